// What sentence-transformers' files say of the steps that follow a model: pooling, and a projection.
#pragma once

#include "lib/model/model.h"

namespace lfm {

/// Nothing unless `modules.json` lists a pooling step.
std::optional<std::string> pooling_folder(const Checkpoint& checkpoint);

/// Sets the pooling and the projection's width. Throws for a step that a GGUF cannot state.
void read_embedder_files(const Checkpoint& checkpoint, Model& model);

}  // namespace lfm
