// Encoders, embedders and drafts borrow a chat model's type and tensors, and would run as one without complaint.
#pragma once

#include "lib/model/checkpoint.h"

namespace lfm {

/// Throws, naming the evidence, if the model is not one that predicts each token from those before it.
void require_causal(const Checkpoint& checkpoint);

}  // namespace lfm
