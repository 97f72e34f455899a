// Everything in an output besides its weights.
#pragma once

#include <string>

#include "formats/safetensors.h"
#include "lib/plan/plan.h"

namespace lfm {

/// Whether a file of this name is one that travels with a model's weights.
bool is_asset_name(const std::string& name);

/// The files of a folder or bundle: the source's own where it has them, otherwise made from its GGUF metadata.
StringMap assets_for(const Checkpoint& source, const Plan& plan);

/// A GGUF source keeps all its keys. Otherwise they are made from the settings, the tokenizer and the model card.
GgufMetadata metadata_for(const Checkpoint& source, const Plan& plan);
/// Of the mmproj file, whose matrices have `type`.
GgufMetadata projector_metadata_for(const Checkpoint& source, const Plan& plan, Type type);

}  // namespace lfm
