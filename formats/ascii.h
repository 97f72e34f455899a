// Letter case in names and keywords, which are ASCII.
#pragma once

#include <string>
#include <string_view>

namespace lfm {

inline std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

}  // namespace lfm
