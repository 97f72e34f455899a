// Merges a PEFT LoRA adapter into a model. Only views are made: weights are summed as they are read.
#pragma once

#include "lib/model/model.h"

namespace lfm {

/// Makes `model` what PEFT's `merge_and_unload` gives, and lets the adapter's tokenizer and template, if it has any,
/// take the place of those in `source`. Throws for an option or a tensor that it would have to leave out.
void merge_lora(const Location& adapter, Checkpoint& source, Model& model);

}  // namespace lfm
