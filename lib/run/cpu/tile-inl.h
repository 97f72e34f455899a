// Small float products with what a mixer has cached. A row's arithmetic does not depend on how many are taken at once.
#if defined(LFM_RUN_CPU_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_RUN_CPU_TILE_INL_H
#undef LFM_RUN_CPU_TILE_INL_H
#else
#define LFM_RUN_CPU_TILE_INL_H
#endif

#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// Rows of floats, `stride` apart.
struct FloatRows {
  float* data;
  size_t stride;
};

/// A matrix in the cache, and the one that is read after it.
struct CachedMatrix {
  const uint8_t *data, *next;
  size_t rows, columns;
};

/// What products are added to: `factor` times rows that lie as those of the result do, or nothing.
struct Addend {
  const float* data = nullptr;
  float factor = 1;
};

/// `kVectors` vectors of `out = add + left × right`, from column `first` on.
template <class Format, size_t kRows, size_t kVectors, bool kTransposed>
HWY_INLINE void multiply_strip(FloatRows left, const CachedMatrix& right, size_t first, Addend add, FloatRows out) {
  constexpr size_t kBytes = Format::kValueBytes;
  VF sums[kRows * kVectors];
  const auto at = [&](size_t i) LFM_LAMBDA { return i / kVectors * out.stride + first + i % kVectors * kLanes; };
  repeat<kRows * kVectors>([&](size_t i) LFM_LAMBDA {
    sums[i] = add.data != nullptr ? hn::Mul(hn::Load(df, add.data + at(i)), hn::Set(df, add.factor)) : hn::Zero(df);
  });
  for (size_t k = 0, offset = first * kBytes; k < right.rows; ++k, offset += right.columns * kBytes) {
    repeat<(kVectors * kLanes * kBytes + 63) / 64>(
        [&](size_t line) LFM_LAMBDA { __builtin_prefetch(right.next + offset + 64 * line); });
    VF row[kVectors];
    repeat<kVectors>([&](size_t v)
                         LFM_LAMBDA { row[v] = Format::load(df, right.data + offset + v * kLanes * kBytes); });
    repeat<kRows>([&](size_t r) LFM_LAMBDA {
      const VF factor = hn::Set(df, left.data[kTransposed ? k * left.stride + r : r * left.stride + k]);
      repeat<kVectors>([&](size_t v)
                           LFM_LAMBDA { sums[r * kVectors + v] = hn::MulAdd(factor, row[v], sums[r * kVectors + v]); });
    });
  }
  repeat<kRows * kVectors>([&](size_t i) LFM_LAMBDA { hn::Store(sums[i], df, out.data + at(i)); });
}

/// `out` is aligned, and `right` is a whole number of vectors wide. With `kTransposed`, `left` is read by columns.
template <class Format, size_t kRows, bool kTransposed = false>
HWY_NOINLINE void multiply_cached(FloatRows left, CachedMatrix right, Addend add, FloatRows out) {
  constexpr size_t kVectors = kLanes == 16 || kRows <= 2 ? 4 : 2;  // As many as the registers hold.
  size_t first = 0;
  for (; first + kVectors * kLanes <= right.columns; first += kVectors * kLanes)
    multiply_strip<Format, kRows, kVectors, kTransposed>(left, right, first, add, out);
  for (; first < right.columns; first += kLanes)
    multiply_strip<Format, kRows, 1, kTransposed>(left, right, first, add, out);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
