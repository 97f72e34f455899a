// The K-quants: blocks of 256 values whose groups have small integer scales.
#if defined(LFM_QUANT_K_QUANTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_K_QUANTS_INL_H
#undef LFM_QUANT_K_QUANTS_INL_H
#else
#define LFM_QUANT_K_QUANTS_INL_H
#endif

#include "quant/search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

inline constexpr uint64_t kLowNibbles = 0x0F0F0F0F0F0F0F0F;

/// 16 scale and minimum nibbles, 2-bit codes, the two units
struct Q2_K : BlockFormat<Type::Q2_K, 256, 84, 16, 3, 0> {
  using Codes = Field<16, 32, 2>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    return Codes::load<kFirst>(span);
  }

  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    const VScale scale = broadcast_half(span + 80), minimum = broadcast_half(span + 82);
    unroll<2>([&](auto half) LFM_LAMBDA {
      const auto bytes = load_scalar<uint64_t>(span + 8 * half);
      scale_bytes(bytes & kLowNibbles, scale, out + 8 * half);
      scale_bytes(bytes >> 4 & kLowNibbles, minimum, out + 16 + 8 * half);
    });
  }

  using Grid = EvenGrid<0, 3>;
  static constexpr int kLowestScale = 0, kHighestScale = 15;

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    return fit_affine<3, 16, true>(x, weights, {{0, 0}, {-0.3F, 0}, {0, -0.3F}, {-0.3F, -0.3F}, {0.2F, 0}, {0, 0.2F}});
  }

  static HWY_INLINE void store(Fitted<256, 16>& block, BlockWriter out) {
    out.put_half(80, block.units.scale);
    out.put_half(82, block.units.minimum);
    for (size_t g = 0; g < 16; ++g) block.scales[g] = hn::Or(block.scales[g], hn::ShiftLeft<4>(block.minimums[g]));
    Field<0, 16, 8>::store(block.scales, out);
    Codes::store(block.codes, out);
  }
};

/// third bits, low two bits, 16 scales of six bits, their unit
struct Q3_K : BlockFormat<Type::Q3_K, 256, 110, 16, 7, 4> {
  using High = Field<0, 32, 1>;
  using Low = Field<32, 32, 2>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    return hn::Or(Low::load<kFirst>(span), High::load<kFirst, 2>(span));
  }

  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    const auto low = load_scalar<uint64_t>(span + 96);
    const uint64_t top = load_scalar<uint32_t>(span + 104), tops = top | top >> 2 << 32;
    const VScale unit = broadcast_half(span + 108);
    scale_bytes<32>((low & kLowNibbles) | (tops << 4 & 0x3030303030303030), unit, out);
    scale_bytes<32>((low >> 4 & kLowNibbles) | (tops & 0x3030303030303030), unit, out + 8);
  }

  using Grid = EvenGrid<-4, 3>;
  static constexpr int kLowestScale = -32, kHighestScale = 31;

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    return {fit_symmetric<Grid, 16>(x, weights, {1, 0.94F, 1.06F, 0.88F, 1.12F, 0.8F}), hn::Zero(df)};
  }

  static HWY_INLINE void store(Fitted<256, 16>& block, BlockWriter out) {
    out.put_half(108, block.units.scale);
    for (VI& scale : block.scales) scale = hn::Add(scale, hn::Set(di, 32));
    Field<96, 8, 4>::store(block.scales, out);
    Field<104, 4, 2>::store<4>(block.scales, out);
    Low::store(block.codes, out);
    High::store<2>(block.codes, out);
  }
};

/// the two units, 8 scales and 8 minimums of six bits, [fifth bits], nibbles
template <Type kId, int kBits>
struct AffineK : BlockFormat<kId, 256, 16 + 32 * kBits, 32, (1 << kBits) - 1, 0> {
  static constexpr int kTop = AffineK::kMaxCode;
  using High = Field<16, 32, 1>;
  using Low = Field<AffineK::kBlockBytes - 128, 32, 4>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    if constexpr (kBits == 4) return Low::template load<kFirst>(span);
    return hn::Or(Low::template load<kFirst>(span), High::load<kFirst, 4>(span));
  }

  // Groups 0 to 3 fill the low six bits of a byte each. Groups 4 to 7 keep their top two bits above those, and their
  // low four in the last word.
  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    const auto nibbles = load_scalar<uint32_t>(span + 12);
    unroll<2>([&](auto which) LFM_LAMBDA {
      const auto word = load_scalar<uint32_t>(span + 4 + 4 * which);
      const uint64_t late = (nibbles >> 4 * which & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
      scale_bytes((word & 0x3F3F3F3F) | late << 32, broadcast_half(span + 2 * which), out + 8 * which);
    });
  }

  using Grid = EvenGrid<0, kTop>;
  static constexpr int kLowestScale = 0, kHighestScale = 63;

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    constexpr float kClip = -0.35F, kFree = 0.3F;
    return fit_affine<kTop, 32, true>(x, weights,
                                      {{0, 0},
                                       {kClip, 0},
                                       {0, kClip},
                                       {kClip, kClip},
                                       {kFree, 0},
                                       {0, kFree},
                                       {kFree, kClip},
                                       {kClip, kFree},
                                       {kFree, kFree}});
  }

  static HWY_INLINE void store(Fitted<256, 8>& block, BlockWriter out) {
    out.put_half(0, block.units.scale);
    out.put_half(2, block.units.minimum);
    VI bytes[12];
    for (size_t g = 0; g < 4; ++g) {
      const VI scale = block.scales[g + 4], minimum = block.minimums[g + 4];
      bytes[g] = hn::Or(block.scales[g], hn::ShiftLeft<6>(hn::ShiftRight<4>(scale)));
      bytes[g + 4] = hn::Or(block.minimums[g], hn::ShiftLeft<6>(hn::ShiftRight<4>(minimum)));
      bytes[g + 8] = hn::Or(hn::And(scale, hn::Set(di, 15)), hn::ShiftLeft<4>(minimum));
    }
    Field<4, 12, 8>::store(bytes, out);
    Low::store(block.codes, out);
    if constexpr (kBits == 5) High::store<4>(block.codes, out);
  }
};

using Q4_K = AffineK<Type::Q4_K, 4>;
using Q5_K = AffineK<Type::Q5_K, 5>;

/// nibbles, top two bits, 16 signed scale bytes, their unit
struct Q6_K : BlockFormat<Type::Q6_K, 256, 210, 16, 63, 32> {
  using Low = Field<0, 64, 4>;
  using High = Field<128, 32, 2>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    return hn::Or(Low::load<kFirst>(span), High::load<kFirst, 4>(span));
  }

  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    const VScale unit = broadcast_half(span + 208);
    scale_bytes(load_scalar<uint64_t>(span + 192), unit, out);
    scale_bytes(load_scalar<uint64_t>(span + 200), unit, out + 8);
  }

  using Grid = EvenGrid<-32, 31>;
  static constexpr int kLowestScale = -128, kHighestScale = 127;

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    return {
        fit_symmetric<Grid, 16>(x, weights, {1, 0.988F, 1.012F, 0.976F, 0.964F, 0.952F, 0.94F, 0.928F, 0.916F, 0.904F}),
        hn::Zero(df)};
  }

  static HWY_INLINE void store(Fitted<256, 16>& block, BlockWriter out) {
    out.put_half(208, block.units.scale);
    Field<192, 16, 8>::store(block.scales, out);
    Low::store(block.codes, out);
    High::store<4>(block.codes, out);
  }
};

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
