// The safetensors container and its shard index.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/tensor.h"

namespace lfm {

using StringMap = std::map<std::string, std::string>;

struct SafetensorsFile {
  std::vector<Tensor> tensors;  ///< In the order of their data.
  StringMap metadata;
};

/// Reads the header alone, and checks that the tensors cover the rest of the file exactly.
SafetensorsFile read_safetensors(const SourcePtr& source);

/// The length field and header for `tensors` (name, type, shape and bytes), whose data follow in order without gaps.
/// Spaces pad the result to a multiple of `alignment`.
std::string safetensors_header(std::span<const Tensor> tensors, const StringMap& metadata, size_t alignment = 8);

/// The distinct files that an index names, sorted. None of them reaches outside the index's folder.
std::vector<std::string> read_shard_index(const ByteSource& index);

}  // namespace lfm
