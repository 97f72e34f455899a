// Encoders, embedders and drafts borrow a chat model's type and tensors, and would run as one without complaint.
#pragma once

#include "lib/model/checkpoint.h"
#include "lib/model/family.h"

namespace lfm {

/// The id of the finding that `require_causal` leads to.
inline constexpr const char* kNotAChatModel = "not-a-chat-model";

/// Throws, naming the evidence, if the model is not one that predicts each token from those before it.
void require_causal(const Checkpoint& checkpoint);

/// The same, except that it lets pass a model which some family describes, and then sets `why_no_text`.
Purpose read_purpose(const Checkpoint& checkpoint, std::string& why_no_text);

}  // namespace lfm
