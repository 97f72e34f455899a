// `tokenizers` reads a split pattern with Oniguruma, in which some signs mean other things than in PCRE2.
#pragma once

#include <string>
#include <string_view>

namespace lfm {

/// The same pattern for PCRE2. Throws for a construct that cannot be translated.
std::string translate_split_pattern(std::string_view pattern, const std::string& where);

}  // namespace lfm
