// The tokens that a model is calibrated on.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/model/model.h"
#include "lib/text/tokenizer.h"

namespace lfm {

/// Sequences that each start at position zero and fit one batch of any backend.
using Windows = std::vector<std::vector<TokenId>>;
inline constexpr int64_t kWindowTokens = 512;

/// Model-written for this project: prose of many kinds, code, a dozen languages, and chats in the model's template.
std::string built_in_calibration_text(const Vocabulary& vocabulary);

/// Of a text with more than `most_tokens`, windows are taken evenly from all of it. `where` names it in messages.
Windows calibration_windows(const Model& model, const Tokenizer& tokenizer, std::string_view text,
                            const std::string& where, int64_t most_tokens);

/// At most `count` of the windows, spread evenly.
Windows spread_over(const Windows& windows, int64_t count);

int64_t token_count(const Windows& windows);

}  // namespace lfm
