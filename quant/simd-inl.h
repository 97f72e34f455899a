// Vector types, and the few operations that Highway 1.0.3 lacks. All code that names an instruction set is here.
#if defined(LFM_QUANT_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_SIMD_INL_H
#undef LFM_QUANT_SIMD_INL_H
#else
#define LFM_QUANT_SIMD_INL_H
#endif

#include "quant/targets.h"

#include <hwy/highway.h>

#include <cmath>
#include <cstring>
#include <utility>

#undef LFM_AVX512
#undef LFM_AVX2
#undef LFM_PORTABLE
#define LFM_AVX512 (HWY_TARGET == HWY_AVX3_DL)
#define LFM_AVX2 (HWY_TARGET == HWY_AVX2)
#define LFM_PORTABLE (HWY_TARGET == HWY_SSSE3 || HWY_TARGET == HWY_EMU128)

// Marks a lambda that holds vector code: compilers do not extend the enclosing target to it.
#undef LFM_LAMBDA
#define LFM_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> df;
inline constexpr hn::ScalableTag<int32_t> di;
inline constexpr hn::ScalableTag<uint32_t> du;
inline constexpr hn::ScalableTag<int16_t> di16;
inline constexpr hn::ScalableTag<uint8_t> du8;
inline constexpr hn::ScalableTag<int8_t> di8;
using VF = hn::Vec<hn::ScalableTag<float>>;
using VI = hn::Vec<hn::ScalableTag<int32_t>>;
using VU = hn::Vec<hn::ScalableTag<uint32_t>>;
using VI16 = hn::Vec<hn::ScalableTag<int16_t>>;
using VU8 = hn::Vec<hn::ScalableTag<uint8_t>>;
using VI8 = hn::Vec<hn::ScalableTag<int8_t>>;

inline constexpr size_t kLanes = hn::MaxLanes(df);
inline constexpr size_t kVectorBytes = 4 * kLanes;

template <class Body, size_t... kIndices>
HWY_INLINE void unroll(const Body& body, std::index_sequence<kIndices...> /*indices*/) {
  (body(std::integral_constant<size_t, kIndices>()), ...);
}

/// Calls `body` with each index below `kCount` as a constant. Each call is compiled apart, so prefer `repeat`.
template <size_t kCount, class Body>
HWY_INLINE void unroll(const Body& body) {
  unroll(body, std::make_index_sequence<kCount>());
}

/// A loop that the optimizer unrolls, which keeps arrays of vectors in registers.
template <size_t kCount, class Body>
HWY_INLINE void repeat(const Body& body) {
#pragma GCC unroll 64
  for (size_t i = 0; i != kCount; ++i) body(i);
}

/// Calls `body(tag, index)` over `count` floats: whole vectors, then the rest one by one.
template <class Body>
HWY_INLINE void for_lanes(size_t count, const Body& body) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(df, i);
  for (; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

template <class T>
HWY_INLINE T load_scalar(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

HWY_INLINE float sum_of(VF v) { return hn::GetLane(hn::SumOfLanes(df, v)); }

/// a * b + c with one rounding on every target, so that encoders give the same bytes everywhere.
HWY_INLINE VF fused(VF a, VF b, VF c) {
#if LFM_PORTABLE
  for (size_t i = 0; i < kLanes; ++i) c.raw[i] = std::fma(a.raw[i], b.raw[i], c.raw[i]);
  return c;
#else
  return hn::MulAdd(a, b, c);
#endif
}

/// Rounds to the nearest integer, ties to even, for magnitudes below 2^22. Two additions are cheaper than `Round`.
HWY_INLINE VF nearest(VF v) {
  const VF magic = hn::Set(df, 0x1.8p23F);
  return hn::Sub(hn::Add(v, magic), magic);
}

/// Widens IEEE half floats, given as their bits.
template <class D, class V16>
HWY_INLINE hn::Vec<D> widen_half(D d, V16 bits) {
#if LFM_PORTABLE  // Highway's own turns infinities and NaNs into finite numbers.
  const hn::RebindToUnsigned<D> d32;
  const auto wide = hn::PromoteTo(d32, bits), magnitude = hn::And(wide, hn::Set(d32, 0x7FFF));
  const auto scaled = hn::BitCast(d32, hn::Mul(hn::BitCast(d, hn::ShiftLeft<13>(magnitude)), hn::Set(d, 0x1p112F)));
  const auto special = hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(d32, 0x7BFF)), hn::Set(d32, 0x7F800000));
  return hn::BitCast(d, hn::Or(hn::Or(scaled, special), hn::ShiftLeft<16>(hn::Xor(wide, magnitude))));
#else
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
#endif
}

/// The bits of the nearest half float, ties to even, one per 32-bit lane. Highway's portable code truncates.
template <class D>
HWY_INLINE auto half_bits(D d, hn::Vec<D> v) {
  const hn::RebindToSigned<D> d32;
  const auto magnitude = hn::Min(hn::Abs(v), hn::Set(d, 65536.0F)), half = hn::Set(d, 0.5F);
  const auto bits = hn::BitCast(d32, magnitude);
  const auto odd = hn::And(hn::ShiftRight<13>(bits), hn::Set(d32, 1));
  const auto normal = hn::ShiftRight<13>(hn::Add(hn::Add(bits, odd), hn::Set(d32, 0xFFF - (112 << 23))));
  // Adding 0.5 leaves a subnormal's ten bits, already rounded, at the bottom of the float.
  const auto subnormal = hn::Sub(hn::BitCast(d32, hn::Add(magnitude, half)), hn::BitCast(d32, half));
  const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(d32, v)), hn::Set(d32, 0x8000));
  return hn::Or(hn::IfThenElse(hn::Lt(bits, hn::Set(d32, 113 << 23)), subnormal, normal), sign);
}

/// The same for bfloat16.
template <class D>
HWY_INLINE auto bfloat_bits(D /*d*/, hn::Vec<D> v) {
  const hn::RebindToUnsigned<D> d32;
  const auto bits = hn::BitCast(d32, v), odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d32, 1));
  return hn::BitCast(hn::RebindToSigned<D>(), hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(d32, 0x7FFF))));
}

/// Stores the result of `half_bits` or `bfloat_bits`.
template <class D, class V32>
HWY_INLINE void store_16_bits(D /*d*/, V32 bits, void* to) {
  const hn::Rebind<uint16_t, D> d16;
  hn::StoreU(hn::DemoteTo(d16, bits), d16, static_cast<uint16_t*>(to));
}

/// Fills a vector with runs of `kRun` bytes: each run `kRepeats` times, then the run `kStride` bytes further on.
template <size_t kRun, size_t kRepeats, size_t kStride>
HWY_INLINE VU8 load_runs(const uint8_t* from) {
  if constexpr (kRun >= kVectorBytes) {
    return hn::LoadU(du8, from);
  } else if constexpr (kRun == 16 && kRun * kRepeats >= kVectorBytes) {
    return hn::LoadDup128(du8, from);
  } else {
#if LFM_AVX512
    const hn::Half<hn::ScalableTag<uint8_t>> half;
    if constexpr (kRepeats == 1) {
      return hn::Combine(du8, hn::LoadU(half, from + kStride), hn::LoadU(half, from));
    } else if constexpr (kRun == 32) {
      return VU8{_mm512_maskz_broadcast_i64x4(0xFF, hn::LoadU(half, from).raw)};
    } else {
      const __m128i upper = hn::LoadU(hn::Full128<uint8_t>(), from + kStride).raw;
      return VU8{_mm512_mask_broadcast_i32x4(hn::LoadDup128(du8, from).raw, 0xFF00, upper)};
    }
#endif
  }
}

#if LFM_AVX512
/// Picks 32-bit words among `kBytes` bytes, which are stored as runs of `kRun` bytes, `kStride` apart.
template <size_t kBytes, size_t kRun, size_t kStride>
HWY_INLINE VU8 pick_words(const uint8_t* from, const uint32_t* indices) {
  const auto load = [&](size_t first) LFM_LAMBDA {
    if constexpr (kBytes == 32) return _mm512_castsi256_si512(hn::LoadU(hn::Full256<uint8_t>(), from).raw);
    if constexpr (kRun == kStride) return hn::LoadU(du8, from + first).raw;
    const auto run = [&](size_t i) LFM_LAMBDA {
      return hn::LoadU(hn::Full128<uint8_t>(), from + (first / 16 + i) * kStride).raw;
    };
    __m512i runs = _mm512_inserti32x4(_mm512_castsi128_si512(run(0)), run(1), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(runs, run(2), 2), run(3), 3);
  };
  const __m512i order = hn::LoadU(du, indices).raw;
  if constexpr (kBytes == 128) return VU8{_mm512_permutex2var_epi32(load(0), order, load(64))};
  return VU8{_mm512_maskz_permutexvar_epi32(0xFFFF, order, load(0))};
}

/// Bit i of each byte becomes the parity of that byte under mask 7 - i of its 64-bit lane of `masks`.
HWY_INLINE VU8 select_bits(VU8 bytes, const uint64_t* masks) {
  const auto matrices = hn::LoadU(hn::ScalableTag<uint64_t>(), masks);
  VU8 selected;
  asm("vgf2p8affineqb $0, %2, %1, %0" : "=v"(selected.raw) : "v"(bytes.raw), "v"(matrices.raw));
  return selected;
}
#else
template <size_t kBytes, size_t kRun, size_t kStride>
VU8 pick_words(const uint8_t* from, const uint32_t* indices);  // Named only in discarded branches.
VU8 select_bits(VU8 bytes, const uint64_t* masks);
#endif

/// Transposes a square of 32-bit lanes.
template <class D>
HWY_INLINE void transpose(D d, hn::Vec<D> (&rows)[kLanes]) {
  constexpr size_t kStages = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
  repeat<kStages>([&](size_t /*stage*/) LFM_LAMBDA {
    hn::Vec<D> next[kLanes];
    repeat<kLanes / 2>([&](size_t i) LFM_LAMBDA {
      next[i] = hn::ConcatEven(d, rows[2 * i + 1], rows[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(d, rows[2 * i + 1], rows[2 * i]);
    });
    repeat<kLanes>([&](size_t i) LFM_LAMBDA { rows[i] = next[i]; });
  });
}

inline constexpr bool kHasQuadDot = LFM_AVX512;

#if LFM_AVX512
// Highway's target string lacks VNNI and BF16, so their intrinsics do not compile.

/// Adds four neighbouring products of unsigned and signed bytes to each lane.
HWY_INLINE VI quad_dot(VI sum, VU8 codes, VI8 inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(codes.raw), "v"(inputs.raw));
  return sum;
}

/// Adds two neighbouring products of bfloat16 values to each lane. Only where `has_bfloat_dot()`.
HWY_INLINE VF bfloat_dot(VF sum, VF pairs, VF other_pairs) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(pairs.raw), "v"(other_pairs.raw));
  return sum;
}
inline bool has_bfloat_dot() { return __builtin_cpu_supports("avx512bf16") != 0; }
#else
VI quad_dot(VI sum, VU8 codes, VI8 inputs);  // Named only in discarded branches.
VF bfloat_dot(VF sum, VF pairs, VF other_pairs);
inline bool has_bfloat_dot() { return false; }
#endif

/// Sums two neighbouring products of signed bytes. No input is -128.
HWY_INLINE VI16 signed_pair_dot(VI8 weights, VI8 inputs) {
#if LFM_AVX2
  return VI16{_mm256_maddubs_epi16(_mm256_abs_epi8(weights.raw), _mm256_sign_epi8(inputs.raw, weights.raw))};
#else
  const VI16 a = hn::BitCast(di16, weights), b = hn::BitCast(di16, inputs);
  const VI16 even = hn::Mul(hn::ShiftRight<8>(hn::ShiftLeft<8>(a)), hn::ShiftRight<8>(hn::ShiftLeft<8>(b)));
  return hn::Add(even, hn::Mul(hn::ShiftRight<8>(a), hn::ShiftRight<8>(b)));
#endif
}

/// The same for codes below 128.
HWY_INLINE VI16 pair_dot(VU8 codes, VI8 inputs) {
#if LFM_AVX2
  return VI16{_mm256_maddubs_epi16(codes.raw, inputs.raw)};
#else
  return signed_pair_dot(hn::BitCast(di8, codes), inputs);
#endif
}

/// Sums neighbouring 16-bit lanes.
HWY_INLINE VI sum_pairs(VI16 v) {
#if LFM_AVX2
  return VI{_mm256_madd_epi16(v.raw, _mm256_set1_epi16(1))};
#else
  const VI both = hn::BitCast(di, v);
  return hn::Add(hn::ShiftRight<16>(hn::ShiftLeft<16>(both)), hn::ShiftRight<16>(both));
#endif
}

/// Stops the compiler from reordering a chain of integer sums, which would spill a tile's registers.
template <class V>
HWY_INLINE void pin([[maybe_unused]] V& v) {
#if LFM_AVX2
  asm("" : "+x"(v.raw));
#endif
}

/// Lane i of the result is `table[kFirst + i / kRepeats]`. The table was stored eight at a time at most.
template <size_t kFirst, size_t kRepeats>
HWY_INLINE VF repeat_entries(const float* table) {
  if constexpr (kRepeats >= kLanes) {
    return hn::Set(df, table[kFirst]);
  } else if constexpr (kRepeats == 1) {
    const hn::Half<hn::ScalableTag<float>> half;
    return hn::Combine(df, hn::Load(half, table + kFirst + kLanes / 2), hn::Load(half, table + kFirst));
  } else {
    HWY_ALIGN int32_t indices[kLanes];
    unroll<kLanes>([&](auto i) LFM_LAMBDA { indices[i] = kFirst % 8 + i / kRepeats; });
    const auto eight = hn::Load(hn::CappedTag<float, 8>(), table + kFirst / 8 * 8);
#if LFM_AVX512
    return VF{_mm512_maskz_permutexvar_ps(0xFFFF, hn::Load(di, indices).raw, _mm512_castps256_ps512(eight.raw))};
#else
    return hn::TableLookupLanes(eight, hn::SetTableIndices(df, indices));
#endif
  }
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
