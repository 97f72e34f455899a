// The GGUF container, versions 2 and 3, little-endian.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/gguf_metadata.h"
#include "formats/tensor.h"

namespace lfm {

struct GgufFile {
  GgufMetadata metadata;
  std::vector<Tensor> tensors;  ///< In the order of their data.
  uint64_t data_start = 0;
};

/// Holds the header of a model with 200,000 tokens or so. No field gives a header's length, so this much of a remote
/// file is requested at once, and taken only as far as the header goes.
inline constexpr uint64_t kUsualGgufHeaderBytes = 9 << 20;

bool is_gguf(const ByteSource& source);

/// Reads the header alone, and checks the rules that llama.cpp's loader checks.
GgufFile read_gguf(const SourcePtr& source);

struct GgufLayout {
  std::string header;             ///< Padded, so that the data follow at once.
  std::vector<uint64_t> offsets;  ///< Of each tensor, from the start of the file.
  uint64_t file_bytes = 0;
};

/// Lays out a version 3 file for `tensors` (name, type, shape and bytes).
GgufLayout lay_out_gguf(const GgufMetadata& metadata, std::span<const Tensor> tensors);

/// A name of the form PREFIX-00001-of-00004.gguf.
struct SplitName {
  std::string prefix;
  int part;  ///< From 1.
  int count;

  static std::optional<SplitName> parse(std::string_view path);
  std::string path() const;
};

}  // namespace lfm
