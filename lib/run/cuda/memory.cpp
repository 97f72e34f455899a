#include "lib/run/cuda/memory.h"

namespace lfm::cuda {

void Memory::grow(Buffer& buffer, size_t bytes) {
  Buffer larger{gpu_.allocate(bytes), bytes};
  if (buffer.bytes > 0) gpu_.copy(buffer.data.get(), larger.data.get(), buffer.bytes);
  buffer = std::move(larger);
  ++generation_;
}

const float* Memory::of(const Vector& vector) {
  if (vector.empty()) return nullptr;
  Buffer& copy = copies_[vector.data()];
  return copy.bytes > 0 ? reserve<float>(copy, 0) : upload<float>(copy, vector);
}

Weights Memory::stacked(size_t count, const std::function<const Matrix&(size_t)>& matrix) {
  const Matrix& first = matrix(0);
  Buffer& copy = copies_[first.data];
  if (copy.bytes == 0) {
    grow(copy, count * first.bytes());
    for (size_t i = 0; i < count; ++i)
      gpu_.upload({matrix(i).data, first.bytes()}, copy.data.get() + i * first.bytes());
  }
  return {first.type, static_cast<int32_t>(first.rows), static_cast<int32_t>(first.columns),
          static_cast<int64_t>(first.row_bytes()), reserve<uint8_t>(copy, 0)};
}

}  // namespace lfm::cuda
