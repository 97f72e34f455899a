// Conversion between float32 and the stored number formats.
#pragma once

#include <cstddef>
#include <span>

#include "quant/types.h"

namespace lfm {

bool can_decode(Type type);
bool can_encode(Type type);

/// `values` holds a whole number of blocks and `bytes` exactly those blocks, at any alignment.
void decode(Type type, std::span<const std::byte> bytes, std::span<float> values);

/// A type, and how values are rounded to it.
struct Encoding {
  Type type = Type::F32;
  /// For Q8_0 and Q4_0: no search, and each block's largest magnitude becomes this level. Zero for the type's own way.
  float reach = 0;

  bool operator==(const Encoding&) const = default;
};

/// As `decode`, the other way. The values are finite. The bytes do not depend on the instruction set, and those of a
/// block do not depend on its neighbours. `importance` is empty, or says how much each value's squared error counts.
void encode(Encoding encoding, std::span<const float> values, std::span<std::byte> bytes,
            std::span<const float> importance = {});

/// Whether `encode` searches for scales, and so has a use for importance.
inline bool is_searched(Encoding encoding) {
  return is_quantized(encoding.type) && encoding.type != Type::Q8_0 && encoding.reach == 0;
}

/// The largest magnitude among `values`; infinity if one of them is NaN.
float max_magnitude(std::span<const float> values);

/// Adds each magnitude to `sums`, in units of 2^-20 of the largest. Integer sums do not depend on their order.
/// There is a multiple of 16 values.
void add_relative_magnitudes(std::span<const float> values, std::span<int32_t> sums);

}  // namespace lfm
