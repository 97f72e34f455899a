// The same model, arranged as each consumer expects it. Only views are made: no weight is read.
#pragma once

#include "lib/model/model.h"

namespace lfm {

/// With GGUF's names and row order, and with settings that llama.cpp lacks folded into the weights. Throws for a
/// setting that llama.cpp would run wrongly.
Model in_gguf_form(Model model);

/// With transformers' names, shapes, values and order, and one weight for each expert.
Model in_checkpoint_form(Model model);

/// With Q and K in the given rotary layout.
Model with_pairs(Model model, bool adjacent);

/// With the heads of each delta rule in the given order. This moves columns, so it must come before quantizing.
Model with_tiled_heads(Model model, bool tiled);
/// The same for a matrix whose columns are those heads' values.
Tensor with_tiled_columns(const Tensor& tensor, const Settings& settings, bool tiled);

/// With the experts' common factor multiplied into their last matrices.
Model with_routed_scale_folded(Model model);

/// With a copy of a tied embedding as the head.
Model with_own_head(Model model);

/// Drops a stored head that is declared tied and does equal the embedding. This one reads both.
void drop_redundant_head(Model& model);

}  // namespace lfm
