// A named array whose bytes lie in a `ByteSource`.
#pragma once

#include <string>
#include <vector>

#include "formats/byte_source.h"
#include "quant/types.h"

namespace lfm {

/// The last dimension is the contiguous one, whatever the container's own order.
using Shape = std::vector<int64_t>;

/// As "[2048, 512]".
std::string to_string(const Shape& shape);

/// A cheap handle. A row is one run of the last dimension.
struct Tensor {
  std::string name;
  Type type = Type::F32;
  Shape shape;
  SourcePtr source;
  uint64_t offset = 0;
  uint64_t bytes = 0;

  int64_t elements() const;
  int64_t row_length() const { return shape.empty() ? 1 : shape.back(); }
  int64_t rows() const { return row_length() == 0 ? 0 : elements() / row_length(); }
  uint64_t row_bytes() const { return bytes_for(type, row_length()); }

  /// Reads as many rows as `out` holds.
  void read_rows(int64_t first_row, MutableBytes out) const { source->read(offset + first_row * row_bytes(), out); }
  /// The same, decoded. Throws for a type that has no decoder.
  void read_floats(int64_t first_row, std::span<float> out) const;
  std::vector<float> read_floats() const;

  /// Empty unless the tensor is one run of local bytes.
  Bytes mapped() const { return source->mapped(offset, bytes); }
};

/// The size of a tensor that `file` describes. Throws if the shape is absurd or not a whole number of blocks.
uint64_t checked_bytes(const Tensor& tensor, const std::string& file);

/// Throws if two of `tensors` share a name.
void require_unique_names(std::span<const Tensor> tensors, const std::string& file);

/// Throws, naming the tensor and its type, unless `read_floats` can serve it.
void require_decodable(const Tensor& tensor);

}  // namespace lfm
