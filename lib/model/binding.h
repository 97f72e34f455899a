// Matches a checkpoint's tensors with the roles that its settings call for.
#pragma once

#include "formats/json.h"
#include "lib/model/model.h"

namespace lfm {

/// Fills `model.weights`. A tensor that is missing, misshapen or claimed by nothing is an error in `findings`.
/// `config` is null for a GGUF. In a wrapped model, what lies outside the language model is left out with a warning.
void bind_weights(const Checkpoint& checkpoint, const Json& config, bool is_wrapped, Model& model, Findings& findings);

/// The tensors that are no part of the checkpoint's language model: towers, and layers that predict further tokens.
std::vector<Tensor> tensors_left_out(const Checkpoint& checkpoint, Model model);

/// For a wrapper with a vision tower: whether a tensor is the tower's, and the name that it gives one of the language
/// model's.
bool is_beside_language_model(std::string_view name);
std::string wrapped_name(std::string name);

}  // namespace lfm
