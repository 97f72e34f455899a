// The formats whose four bits pick a level from a table.
#if defined(LFM_QUANT_TABLE_QUANTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_TABLE_QUANTS_INL_H
#undef LFM_QUANT_TABLE_QUANTS_INL_H
#else
#define LFM_QUANT_TABLE_QUANTS_INL_H
#endif

#include "quant/search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// The uneven levels of the IQ4 formats.
struct Iq4Grid {
  static constexpr float kFar = -127;
  /// Each level plus 128.
  alignas(16) static constexpr uint8_t kLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                      129, 141, 153, 166, 181, 197, 217, 241};

  static HWY_INLINE VU8 look_up(VU8 codes) { return hn::TableLookupBytes(hn::LoadDup128(du8, kLevels), codes); }

  static HWY_INLINE VF level(VF v) { return hn::ConvertTo(df, hn::Sub(raised_level(code(v)), hn::Set(di, 128))); }

  /// A binary search among the midpoints.
  static HWY_INLINE VI code(VF v) {
    alignas(16) static constexpr uint8_t kLowest[16] = {0,   13,  35,  54,  71,  86,  100, 112,
                                                        124, 135, 147, 160, 174, 189, 207, 229};
    // Truncating a quarter higher is right for the midpoints that are whole, as for the halves, to within a quarter.
    const VI target = hn::ConvertTo(di, clamp(hn::Add(v, hn::Set(df, 128.25F)), 0, 255));
    VI found = hn::Zero(di);
    for (int bit = 8; bit > 0; bit /= 2) {
      const VI next = hn::Or(found, hn::Set(di, bit));
      const VI lowest = hn::BitCast(di, hn::TableLookupBytes(hn::LoadDup128(du8, kLowest), hn::BitCast(du8, next)));
      found = hn::IfThenElse(hn::Lt(target, lowest), found, next);
    }
    return found;
  }

 private:
  static HWY_INLINE VI raised_level(VI codes) {
    return hn::And(hn::BitCast(di, look_up(hn::BitCast(du8, codes))), hn::Set(di, 0xFF));
  }
};

/// The grid is lopsided, so the extreme value is tried at both of its ends.
inline constexpr std::initializer_list<float> kIq4Reaches = {1,      0.96F,  1.04F,  0.92F, 1.08F,
                                                             -0.89F, -0.85F, -0.93F, -0.97F};

/// scale, 32 nibbles
struct IQ4_NL : BlockFormat<Type::IQ4_NL, 32, 18, 32, 255, 128> {
  using Nibbles = Field<2, 16, 4, kBlockBytes>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    return Iq4Grid::look_up(Nibbles::load<kFirst>(span));
  }
  static HWY_INLINE void factors(const uint8_t* span, float* out) { gather_halves<kBlockBytes>(span, out); }

  using Grid = Iq4Grid;

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    return {fit_symmetric<Grid, 32>(x, weights, kIq4Reaches), hn::Zero(df)};
  }

  static HWY_INLINE void store(Fitted<32, 1>& block, BlockWriter out) {
    out.put_half(0, block.units.scale);
    Nibbles::store(block.codes, out);
  }
};

/// unit, the top two and the low four bits of 8 scales, nibbles
struct IQ4_XS : BlockFormat<Type::IQ4_XS, 256, 136, 32, 255, 128> {
  using Nibbles = Field<8, 16, 4>;

  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    return Iq4Grid::look_up(Nibbles::load<kFirst>(span));
  }

  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    // Both fields are spread out to one byte for each scale, halving the distance at each step.
    uint64_t low = load_scalar<uint32_t>(span + 4), top = load_scalar<uint16_t>(span + 2);
    low = (low | low << 16) & 0x0000FFFF0000FFFF;
    low = (low | low << 8) & 0x00FF00FF00FF00FF;
    low = (low | low << 4) & 0x0F0F0F0F0F0F0F0F;
    top = (top | top << 24) & 0x000000FF000000FF;
    top = (top | top << 12) & 0x000F000F000F000F;
    top = (top | top << 6) & 0x0303030303030303;
    scale_bytes<32>(low | top << 4, broadcast_half(span), out);
  }

  using Grid = Iq4Grid;
  static constexpr int kLowestScale = -32, kHighestScale = 31;

  static HWY_INLINE Fit fit(const VF* x, const VF* weights) {
    return {fit_symmetric<Grid, 32>(x, weights, kIq4Reaches), hn::Zero(df)};
  }

  static HWY_INLINE void store(Fitted<256, 8>& block, BlockWriter out) {
    out.put_half(0, block.units.scale);
    for (VI& scale : block.scales) scale = hn::Add(scale, hn::Set(di, 32));
    Field<2, 1, 2>::store<4>(block.scales, out);
    Field<4, 1, 4>::store(block.scales, out);
    Nibbles::store(block.codes, out);
  }
};

/// a power of two, 32 four-bit floats
struct MXFP4 : BlockFormat<Type::MXFP4, 32, 17, 32, 28, 16> {
  template <size_t kFirst>
  static HWY_INLINE VU8 codes(const uint8_t* span) {
    // Twice each level, plus 16.
    alignas(16) static constexpr uint8_t kLevels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    return hn::TableLookupBytes(hn::LoadDup128(du8, kLevels), Field<1, 16, 4, kBlockBytes>::load<kFirst>(span));
  }

  static HWY_INLINE void factors(const uint8_t* span, float* out) {
    unroll<8 / kScaleLanes>([&](auto i) LFM_LAMBDA {
      const auto words = hn::PromoteTo(dscale32, gather_16_bits<kBlockBytes>(span + i * kScaleLanes * kBlockBytes));
      const auto exponent = hn::And(words, hn::Set(dscale32, 0xFF));
      // Half of 2^(exponent - 127), which is subnormal for the two lowest exponents.
      const auto normal = hn::ShiftLeft<23>(hn::Sub(exponent, hn::Set(dscale32, 1)));
      const auto subnormal = hn::ShiftLeft<21>(hn::Add(exponent, hn::Set(dscale32, 1)));
      const auto bits = hn::IfThenElse(hn::Lt(exponent, hn::Set(dscale32, 2)), subnormal, normal);
      hn::Store(hn::BitCast(dscale, bits), dscale, out + i * kScaleLanes);
    });
  }
};

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
