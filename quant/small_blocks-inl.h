// The formats with one half float scale for each 32 evenly spaced codes.
#if defined(LFM_QUANT_SMALL_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_SMALL_BLOCKS_INL_H
#undef LFM_QUANT_SMALL_BLOCKS_INL_H
#else
#define LFM_QUANT_SMALL_BLOCKS_INL_H
#endif

#include "quant/search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// Rounds with the scale that puts the largest magnitude at `reach`, halves away from zero as llama.cpp's Q8_0 does.
template <class Format>
HWY_INLINE void round_by_magnitude(const VF* x, float reach, BlockWriter out) {
  Fitted<32, 1> block;
  block.units.scale = hn::Div(hn::Abs(extreme_of<32>(x)), hn::Set(df, reach));
  const VF inverse = ratio(1, block.units.scale);
  for (size_t i = 0; i < 32; ++i) {
    const VF scaled = hn::Mul(x[i], inverse);
    const VF level = clamp(hn::Add(scaled, hn::CopySign(hn::Set(df, 0.49999997F), scaled)), -128, 127);
    block.codes[i] = hn::Add(hn::ConvertTo(di, level), hn::Set(di, Format::kZero));
  }
  Format::store(block, out);
}

/// scale, 32 signed bytes
struct Q8_0 : BlockFormat<Type::Q8_0, 32, 34, 32, 255, 128> {
  using Bytes = Field<2, 32, 8, kBlockBytes>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    return hn::Xor(Bytes::load<kFirst>(span), hn::Set(du8, 0x80));
  }
  static HWY_INLINE void factors(const uint8_t* span, float* out) { gather_halves<kBlockBytes>(span, out); }

  /// Without -128, which llama.cpp's kernels cannot negate. Only calibration searches this type.
  struct Grid : EvenGrid<-127, 127> {
    static HWY_INLINE VI code(VF v) { return hn::Add(hn::ConvertTo(di, level(v)), hn::Set(di, kZero)); }
  };

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    return {hn::Abs(fit_symmetric<Grid, 32>(x, weights, {1})), hn::Zero(df)};
  }

  static HWY_INLINE void store(Fitted<32, 1>& block, BlockWriter out) {
    out.put_half(0, block.units.scale);
    for (VI& code : block.codes) code = hn::Xor(code, hn::Set(di, 0x80));
    Bytes::store(block.codes, out);
  }
};

/// scale, [offset], [32 fifth bits], 32 nibbles
template <Type kId, int kBits, bool kAffine>
struct NibbleBlock : BlockFormat<kId, 32, 18 + (kAffine ? 2 : 0) + (kBits - 4) * 4, 32, (1 << kBits) - 1,
                                 kAffine ? 0 : 1 << (kBits - 1)> {
  static constexpr size_t kFifthBits = kAffine ? 4 : 2, kBytes = NibbleBlock::kBlockBytes;
  static constexpr int kTop = NibbleBlock::kMaxCode;
  using Nibbles = Field<kBytes - 16, 16, 4, kBytes>;
  using Grid = EvenGrid<-NibbleBlock::kZero, kTop - NibbleBlock::kZero>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    const VU8 low = Nibbles::template load<kFirst>(span);
    if constexpr (kBits == 4) return low;
    const uint8_t* from = span + kFirst / 32 * kBytes + kFifthBits;
    uint64_t bits = load_scalar<uint32_t>(from) >> kFirst % 32;
    if constexpr (kVectorBytes == 64) bits |= uint64_t{load_scalar<uint32_t>(from + kBytes)} << 32;
    const auto fifth = hn::LoadMaskBits(du8, reinterpret_cast<const uint8_t*>(&bits));
    return hn::Or(low, hn::IfThenElseZero(fifth, hn::Set(du8, 16)));
  }

  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    gather_halves<kBytes>(span, out);
    if constexpr (kAffine) gather_halves<kBytes>(span + 2, out + 8, -1);
  }

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    if constexpr (kAffine) {
      return fit_affine<kTop, 32, false>(x, weights,
                                         {{0, 0}, {-0.35F, 0}, {0, -0.35F}, {-0.35F, -0.35F}, {0.2F, 0.2F}});
    } else {
      constexpr float kStep = 0.5F / (kTop + 1);
      return {fit_symmetric<Grid, 32>(
                  x, weights, {1, 1 - kStep, 1 + kStep, 1 - 2 * kStep, 1 + 2 * kStep, 1 - 3 * kStep, 1 - 4 * kStep}),
              hn::Zero(df)};
    }
  }

  static HWY_INLINE void store(Fitted<32, 1>& block, BlockWriter out) {
    out.put_half(0, block.units.scale);
    if constexpr (kAffine) out.put_half(2, hn::Neg(block.units.minimum));
    Nibbles::store(block.codes, out);
    if constexpr (kBits == 5) Field<kFifthBits, 1, 1>::template store<4>(block.codes, out);
  }
};

using Q4_0 = NibbleBlock<Type::Q4_0, 4, false>;
using Q4_1 = NibbleBlock<Type::Q4_1, 4, true>;
using Q5_0 = NibbleBlock<Type::Q5_0, 5, false>;
using Q5_1 = NibbleBlock<Type::Q5_1, 5, true>;

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
