// One file or folder that a conversion writes, laid out before any weight is read.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "formats/bundle.h"
#include "lib/plan/plan.h"

namespace lfm {

/// Part `index`, from 1, of `count`.
struct SplitPart {
  int index, count;
};

struct Packaging {
  bool compress = false;               ///< Bundles only.
  std::optional<uint64_t> split_size;  ///< GGUF only, as is `part`.
  std::optional<SplitPart> part;
};

struct Artifact {
  std::filesystem::path path;
  Container container;
  std::string type;
  std::vector<PlannedTensor> tensors;
  /// Of each tensor in the file of weights, and the size of that file. With `compress`, as if without it.
  std::vector<uint64_t> offsets;
  uint64_t weight_file_bytes = 0;
  /// For a bundle, whose header is written last, blanks that keep its room.
  std::string header;
  StringMap assets;
  BundleInfo bundle;
  bool compress = false;
  bool is_companion = false;  ///< A later part, or the mmproj file, of the model before it.

  uint64_t tensor_bytes() const;
  /// With a folder's other files.
  uint64_t bytes() const;
};

/// By the name's ending: .gguf, .lfm, or otherwise a folder.
Container container_of(const std::filesystem::path& path);

/// One artifact, or one for each part of a split GGUF, and then a GGUF's mmproj file if it has one.
std::vector<Artifact> lay_out(const Checkpoint& source, const Plan& plan, const std::filesystem::path& path,
                              const Packaging& packaging);

/// Tensors are converted, and compressed, this many rows at a time.
int64_t chunk_rows(const Tensor& tensor);

/// A bundle's entry for each of the artifact's tensors, without checksums.
std::vector<BundleEntry> bundle_entries(const Artifact& artifact);
BundleEntry asset_entry(const std::string& name, const std::string& content);

}  // namespace lfm
