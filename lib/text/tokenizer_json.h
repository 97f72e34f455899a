// Reads `tokenizer.json`, the file of the `tokenizers` library.
#pragma once

#include <string>
#include <string_view>

#include "lib/text/vocabulary.h"

namespace lfm {

/// Fills what that file decides: tokens, merges, splitting, and the BOS and EOS that the post-processor adds.
Vocabulary parse_tokenizer_json(std::string_view text, const std::string& where);

}  // namespace lfm
