#include "lib/run/cuda/memory.h"

namespace lfm::cuda {

void Memory::grow(Buffer& buffer, size_t bytes) {
  Buffer larger{buffer.place, gpu_.allocate(bytes, buffer.place), bytes};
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
  const auto [body_at, body_bytes, rest_bytes] = sixteen::split_of(first.type);
  const int64_t row_blocks = first.columns / info(first.type).block_values, blocks = first.rows * row_blocks,
                block_bytes = body_bytes + rest_bytes;
  Buffer& copy = copies_[first.data];
  const bool is_new = copy.bytes == 0;
  uint8_t *bodies = reserve<uint8_t>(copy, count * first.bytes()), *rests = bodies + count * blocks * body_bytes;
  constexpr int64_t kBlocksAtOnce = 1 << 18;
  for (size_t i = 0; i < count && is_new; ++i) {
    const Bytes stored{matrix(i).data, first.bytes()};
    if (rest_bytes == 0) gpu_.upload(stored, bodies + i * stored.size());
    for (int64_t done = 0; done < blocks && rest_bytes > 0; done += kBlocksAtOnce) {
      const Bytes some = stored.subspan(done * block_bytes, std::min(kBlocksAtOnce, blocks - done) * block_bytes);
      const int64_t at = i * blocks + done;
      gpu_.launch(SplitBlocks{reinterpret_cast<const uint8_t*>(upload(unsplit_, some)),
                              static_cast<int32_t>(some.size()), body_at, body_bytes, rest_bytes,
                              bodies + at * body_bytes, rests + at * rest_bytes});
    }
  }
  if (is_new) gpu_.wait();  // A kernel may read its weights before the kernel ahead of it has ended.
  return {first.type,
          static_cast<int32_t>(first.rows),
          static_cast<int32_t>(first.columns),
          static_cast<int32_t>(row_blocks * body_bytes),
          static_cast<int32_t>(row_blocks * rest_bytes),
          bodies,
          rests};
}

}  // namespace lfm::cuda
