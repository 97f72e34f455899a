// Reads nanochat's `tokenizer.pkl`, a pickled `tiktoken.Encoding`.
#pragma once

#include <string>

#include "lib/text/vocabulary.h"

namespace lfm {

/// With nanochat's special tokens come its BOS, its stop tokens and its chat format, which no file records.
Vocabulary parse_tiktoken_pickle(std::string content, const std::string& where);

}  // namespace lfm
