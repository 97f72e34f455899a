// Checks on the paths that options name.
#pragma once

#include <algorithm>
#include <filesystem>
#include <span>
#include <string>

#include "formats/error.h"
#include "formats/gguf.h"

namespace lfm::cli {

/// An output takes its name by a rename, which would fail on a folder only after the work, and would replace a device.
inline void require_file_or_nothing(const std::filesystem::path& path) {
  if (std::filesystem::exists(path) && !std::filesystem::is_regular_file(path))
    throw Error(path, "this exists and is not a regular file", "Choose another name");
}

/// Whether `path` names a later part of a split GGUF whose first part is among `paths`.
inline bool is_later_part_among(const std::string& path, std::span<const std::string> paths) {
  const std::optional<SplitName> name = SplitName::parse(path);
  return name && name->part > 1 && std::ranges::contains(paths, SplitName{name->prefix, 1, name->count}.path());
}

}  // namespace lfm::cli
