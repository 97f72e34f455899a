// A draft is saved without a tokenizer, but its GGUF must hold that of its target.
#pragma once

#include "lib/model/model.h"

namespace lfm {

bool lacks_tokenizer(const Checkpoint& source, const Model& model);

/// Gives `source` the tokenizer of `target`, whose files then count among its own. Throws if `draft` is no draft, or
/// does not fit that model.
void borrow_tokenizer(const Checkpoint& target, const Model& draft, Checkpoint& source);

}  // namespace lfm
