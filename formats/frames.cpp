#include "formats/frames.h"

#include <zstd.h>

#include <algorithm>
#include <mutex>
#include <numeric>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

/// A float's exponent byte is predictable and the others are not, so like bytes are stored together, in planes.
template <size_t kPlanes, bool kSplit>
void move_planes(const std::byte* __restrict from, std::byte* __restrict to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t plane = 0; plane < kPlanes; ++plane) {
      const size_t interleaved = i * kPlanes + plane, planar = plane * count + i;
      to[kSplit ? planar : interleaved] = from[kSplit ? interleaved : planar];
    }
  }
}

template <bool kSplit>
void move_planes(Type type, Bytes from, std::byte* to) {
  if (type == Type::F32) return move_planes<4, kSplit>(from.data(), to, from.size() / 4);
  if (is_plain_float(type)) return move_planes<2, kSplit>(from.data(), to, from.size() / 2);
  std::ranges::copy(from, to);
}

class Frames final : public ByteSource {
 public:
  Frames(Tensor stored, Type type, uint64_t bytes, uint64_t frame_bytes)
      : stored_(std::move(stored)), type_(type), bytes_(bytes), frame_bytes_(frame_bytes) {
    if (frame_bytes > limits::kFrameBytes || frame_bytes % info(type).block_bytes != 0 ||
        count() > stored_.bytes / sizeof(uint32_t))
      damaged();
  }

  const std::string& name() const override { return stored_.source->name(); }
  uint64_t size() const override { return bytes_; }

  void read(uint64_t offset, MutableBytes out) const override {
    std::vector<std::byte> whole;
    while (!out.empty()) {
      const uint64_t frame = offset / frame_bytes_, skipped = offset % frame_bytes_;
      const uint64_t size = std::min(frame_bytes_, bytes_ - frame * frame_bytes_);
      const uint64_t wanted = std::min<uint64_t>(size - skipped, out.size());
      if (wanted == size) {
        decompress(frame, out.first(size));
      } else {
        whole.resize(size);
        decompress(frame, whole);
        std::copy_n(whole.data() + skipped, wanted, out.data());
      }
      offset += wanted;
      out = out.subspan(wanted);
    }
  }

 private:
  uint64_t count() const { return (bytes_ + frame_bytes_ - 1) / frame_bytes_; }

  [[noreturn]] void damaged() const {
    throw Error(name(), "tensor " + stored_.name + " does not decompress",
                "The bundle is damaged: download or convert it again");
  }

  /// Where each frame starts, and the last one ends. Read on first use, so that opening a bundle reads its header
  /// alone.
  const std::vector<uint64_t>& starts() const {
    const std::lock_guard lock(mutex_);
    if (!starts_.empty()) return starts_;
    std::vector<uint32_t> sizes(count());
    const uint64_t table = stored_.bytes - sizes.size() * sizeof(uint32_t);
    stored_.source->read(stored_.offset + table, std::as_writable_bytes(std::span(sizes)));
    std::vector<uint64_t> starts(sizes.size() + 1);
    std::inclusive_scan(sizes.begin(), sizes.end(), starts.begin() + 1, std::plus(), uint64_t{0});
    if (starts.back() != table) damaged();
    return starts_ = std::move(starts);
  }

  void decompress(uint64_t frame, MutableBytes out) const {
    const std::vector<uint64_t>& offsets = starts();
    std::vector<std::byte> packed(offsets.at(frame + 1) - offsets[frame]), planes(out.size());
    stored_.source->read(stored_.offset + offsets[frame], packed);
    if (ZSTD_decompress(planes.data(), planes.size(), packed.data(), packed.size()) != planes.size()) damaged();
    move_planes<false>(type_, planes, out.data());
  }

  Tensor stored_;
  Type type_;
  uint64_t bytes_, frame_bytes_;
  mutable std::mutex mutex_;
  mutable std::vector<uint64_t> starts_;
};

}  // namespace

std::vector<std::byte> compress_frame(Type type, Bytes bytes) {
  std::vector<std::byte> planes(bytes.size()), packed(ZSTD_compressBound(bytes.size()));
  move_planes<true>(type, bytes, planes.data());
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  // Weights repeat nothing, and a chance match costs more than its bytes would, so matches are made hard to find.
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, 6);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  const size_t size = ZSTD_compress2(context.get(), packed.data(), packed.size(), planes.data(), planes.size());
  if (ZSTD_isError(size) != 0) throw std::runtime_error(ZSTD_getErrorName(size));
  packed.resize(size);
  return packed;
}

SourcePtr open_frames(const Tensor& stored, Type type, uint64_t bytes, uint64_t frame_bytes) {
  return std::make_shared<Frames>(stored, type, bytes, frame_bytes);
}

}  // namespace lfm
