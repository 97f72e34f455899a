#include "lib/run/bandwidth.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "lib/run/cpu/buffer.h"
#include "lib/run/cpu/matmul.h"

namespace lfm {

double measure_read_bandwidth(ThreadPool& pool) {
  constexpr size_t kPiece = 4 << 20, kPieces = 192;
  cpu::Buffer<std::byte> buffer;
  std::byte* data = buffer.reserve(kPiece * kPieces);
  pool.for_each(kPieces, [&](int64_t piece, int /*thread*/) { std::memset(data + piece * kPiece, 1, kPiece); });
  double best = 0;
  for (int pass = 0; pass < 5; ++pass) {
    const auto started = std::chrono::steady_clock::now();
    pool.for_each(kPieces, [&](int64_t piece, int /*thread*/) { cpu::read_memory(data + piece * kPiece, kPiece); });
    best = std::max(
        best, kPiece * kPieces / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return best;
}

}  // namespace lfm
