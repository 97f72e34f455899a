// Changes the metadata of GGUF files, and leaves their tensors' bytes as they are.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/gguf_metadata.h"
#include "lib/model/findings.h"
#include "lib/support/progress.h"

namespace lfm {

/// Applied in this order.
struct EditOptions {
  std::vector<std::string> remove;
  std::vector<std::string> set;  ///< As `parse_assignment` reads them.
  std::optional<std::string> chat_template;
  bool fix = false;

  bool force = false;  ///< Write a file even if the edit breaks it.
  bool dry_run = false;
};

struct KeyEdit {
  std::string key;
  std::optional<GgufValue> before, after;
};

struct EditedFile {
  std::filesystem::path path;
  std::vector<KeyEdit> changes;
  /// The warnings and errors that `check` has for the result.
  Findings remaining;
};

/// Every file is written anew beside the old one, and none replaces its original before all are whole.
std::vector<EditedFile> edit_files(std::span<const std::string> paths, const EditOptions& options,
                                   const Progress& progress = {});

}  // namespace lfm
