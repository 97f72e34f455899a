// The mmproj file, in which a GGUF model's vision tower lies apart.
#pragma once

#include <filesystem>
#include <optional>

#include "lib/model/model.h"

namespace lfm {

/// The name of the mmproj file that goes with a GGUF of this name.
std::filesystem::path projector_path(const std::filesystem::path& model);

/// Throws if `model`, written as the GGUF `output`, would take up a tower that is not its own.
void require_no_stale_projector(const Model& model, const std::filesystem::path& output);

/// Gives a GGUF's model the tower in `named`, or else in the mmproj file that lies beside it under a matching name, if
/// there is one. That file then counts among the checkpoint's. Problems are errors in `findings`.
void attach_projector(Checkpoint& checkpoint, Model& model, const std::optional<Location>& named, Findings& findings);

}  // namespace lfm
