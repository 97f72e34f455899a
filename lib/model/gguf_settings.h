// Settings from and to the keys that llama.cpp reads.
#pragma once

#include "lib/model/model.h"

namespace lfm {

/// The tensor in which a GGUF holds Llama 3's rotary scaling.
inline constexpr const char* kRopeDivisorsName = "rope_freqs.weight";

/// Fills in the model's family, settings and origins, with llama.cpp's defaults. Throws where it cannot go on.
void read_gguf_settings(const Checkpoint& checkpoint, Model& model, Findings& findings);

/// Sets `general.architecture` and the keys under it, for a model that came from `in_gguf_form`.
void write_gguf_settings(const Model& model, GgufMetadata& metadata);

}  // namespace lfm
