#include "lib/text/windows.h"

#include <algorithm>

namespace lfm {

std::vector<std::vector<TokenId>> cut_windows(const Vocabulary& vocabulary, std::vector<TokenId> ids, int64_t length,
                                              int64_t most) {
  const bool wants_bos = vocabulary.bos && (vocabulary.add_bos || vocabulary.chat_template.contains("bos_token"));
  if (wants_bos && !ids.empty() && ids.front() != vocabulary.bos) ids.insert(ids.begin(), *vocabulary.bos);
  std::vector<std::vector<TokenId>> windows;
  for (auto next = ids.begin(); std::min({most, length, ids.end() - next}) > 1;) {
    const int64_t count = std::min({most, length, ids.end() - next});
    std::vector<TokenId>& window = windows.emplace_back(next, next + count);
    if (wants_bos) window.front() = *vocabulary.bos;
    next += count;
    most -= count;
  }
  return windows;
}

}  // namespace lfm
