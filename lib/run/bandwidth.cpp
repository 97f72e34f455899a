#include "lib/run/bandwidth.h"

#include <chrono>
#include <cstring>

#include "lib/run/cpu/matmul.h"

namespace lfm {
namespace {

constexpr size_t kPiece = 4 << 20, kPieces = 192, kPasses = 6;

}  // namespace

BandwidthMeter::BandwidthMeter(ThreadPool& pool) : pool_(pool) {
  std::byte* data = buffer_.reserve(kPiece * kPieces);
  pool.for_each(kPieces, [&](int64_t piece, int /*thread*/) { std::memset(data + piece * kPiece, 1, kPiece); });
}

double BandwidthMeter::measure() const {
  const auto started = std::chrono::steady_clock::now();
  pool_.for_each(kPasses * kPieces, [&](int64_t piece, int /*thread*/) {
    cpu::read_memory(buffer_.get() + piece % kPieces * kPiece, kPiece);
  });
  return kPasses * kPiece * kPieces / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

}  // namespace lfm
