// Any source, local or remote, as named tensors plus assets.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/bundle.h"
#include "formats/gguf_metadata.h"
#include "formats/tensor.h"
#include "lib/hub/location.h"
#include "lib/model/findings.h"

namespace lfm {

/// PyTorch archives count as `Safetensors`: both hold transformers' names, with the assets in files beside them.
enum class Container { Safetensors, Gguf, Bundle };

using Assets = std::function<std::optional<std::string>(const std::string& name)>;

/// The small files of `folder`, which is empty or ends in a slash.
Assets assets_in(std::shared_ptr<const FileSet> files, std::string folder = {});

struct Checkpoint {
  Location location;
  Container container = Container::Safetensors;
  /// How messages name the whole: the file of a GGUF or bundle, otherwise the folder or repository.
  std::string where;
  /// Every file that the weights' values depend on.
  std::vector<SourcePtr> weight_files;
  /// As stored, under the container's own names.
  std::vector<Tensor> tensors;
  /// Empty unless the container is GGUF.
  GgufMetadata metadata;
  /// Null unless the container is a bundle.
  std::shared_ptr<const Bundle> bundle;
  /// The content of a file beside the weights, such as "config.json". A GGUF has none.
  Assets asset;
  /// The name of the adapter that `merge_lora` added, if any.
  std::string adapter;
};

/// An asset such as "config.json", parsed. An empty object if there is none.
Json json_asset(const Checkpoint& checkpoint, const std::string& name);

/// Thrown for a source that holds several GGUF models, of which none was picked.
struct SeveralModels : Error {
  SeveralModels(const std::string& where, std::vector<FileEntry> found);

  /// A split model stands once, under its first part's name and with the size of all its parts.
  std::vector<FileEntry> models;
};

/// Reads headers only. A weight file that is missing or damaged becomes an error in `findings` and is left out.
Checkpoint open_checkpoint(const Location& location, Findings& findings);

/// The same for a SOURCE as the user typed it. Throws the first error.
Checkpoint open_checkpoint(const std::string& source);

}  // namespace lfm
