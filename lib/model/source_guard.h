#pragma once

#include <filesystem>

#include "lib/model/checkpoint.h"

namespace lfm {

/// Throws if writing to `output` would replace one of the source's weight files, or the folder that holds it.
void require_not_source(const std::filesystem::path& output, const Checkpoint& source);

}  // namespace lfm
