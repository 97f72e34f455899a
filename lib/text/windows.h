#pragma once

#include <vector>

#include "lib/text/vocabulary.h"

namespace lfm {

/// Cuts a text's ids into sequences of 2 to `length` tokens, `most` tokens in all. Where the model wants BOS, it takes
/// the place of each one's first token, as in llama-perplexity, so that the windows are the same.
std::vector<std::vector<TokenId>> cut_windows(const Vocabulary& vocabulary, std::vector<TokenId> ids, int64_t length,
                                              int64_t most);

}  // namespace lfm
