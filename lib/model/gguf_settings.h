// Settings from and to the keys that llama.cpp reads.
#pragma once

#include "lib/model/model.h"

namespace lfm {

/// The tensor in which a GGUF holds Llama 3's rotary scaling, or which pairs stand still.
inline constexpr const char* kRopeDivisorsName = "rope_freqs.weight";

/// Fills in the model's family, settings and origins, with llama.cpp's defaults. Throws where it cannot go on.
void read_gguf_settings(const Checkpoint& checkpoint, Purpose purpose, Model& model, Findings& findings);

/// Sets `general.architecture` and the keys under it, for a model that came from `in_gguf_form`.
void write_gguf_settings(const Model& model, GgufMetadata& metadata);

/// How many blocks at the end predict further tokens, and are no part of the `Model`.
int64_t spare_layers(const GgufMetadata& metadata, const Family& family);
/// Makes a source's keys true of a file without those blocks.
void forget_spare_layers(const Model& model, GgufMetadata& metadata);

/// Whether llama.cpp's reading of the rotary sections turns each pair by a text's position, as transformers' does.
bool turns_every_pair(const Settings& settings);

}  // namespace lfm
