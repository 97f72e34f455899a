// Reading and writing the parts that block formats are made of: bit fields, half floats and byte scales.
#if defined(LFM_QUANT_FIELDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_FIELDS_INL_H
#undef LFM_QUANT_FIELDS_INL_H
#else
#define LFM_QUANT_FIELDS_INL_H
#endif

#include <array>

#include "quant/simd-inl.h"
#include "quant/types.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// Formats are read a span of values at a time: one K-quant block, or eight small blocks.
inline constexpr size_t kSpan = 256;

/// A vector of codes is named by its first value. With sixteen lanes there is a second order, in which lane i has
/// values from the i-th sixteen alone: `kByLane + q` names the vector with their q-th four. A span's four dot products
/// then add up in place, and need one conversion and one scaling.
inline constexpr size_t kByLane = kSpan;

/// The first of the four values in a lane of the vector that `first` names.
constexpr size_t value_in(size_t first, size_t lane) {
  return first < kByLane ? first + 4 * lane : 16 * lane + 4 * (first - kByLane);
}

template <class T, size_t kCount, class Entry>
constexpr std::array<T, kCount> table_of(Entry entry) {
  std::array<T, kCount> table{};
  for (size_t i = 0; i < kCount; ++i) table[i] = static_cast<T>(entry(i));
  return table;
}

/// Encoders work on `kLanes` blocks at once, one block per lane, so that no step needs a horizontal sum.
struct BlockWriter {
  uint8_t* blocks;
  size_t block_bytes;

  /// Writes the low `kBytes` of each lane into that lane's block.
  template <size_t kBytes>
  HWY_INLINE void put(size_t offset, VI words) const {
    HWY_ALIGN int32_t lanes[kLanes];
    hn::Store(words, di, lanes);
    uint8_t* to = blocks + offset;
    for (size_t i = 0; i < kLanes; ++i, to += block_bytes) std::memcpy(to, &lanes[i], kBytes);
  }

  HWY_INLINE void put_half(size_t offset, VF value) const { put<2>(offset, half_bits(df, value)); }
};

/// What a reader gets back from `put_half`.
HWY_INLINE VF as_half(VF value) {
  return widen_half(df, hn::DemoteTo(hn::Rebind<uint16_t, hn::ScalableTag<float>>(), half_bits(df, value)));
}

/// Puts value i of each of `kLanes` blocks of `length` values into `x[i]`.
inline HWY_NOINLINE void spread_blocks(const float* values, size_t length, VF* x) {
  for (size_t first = 0; first < length; first += kLanes) {
    VF square[kLanes];
    unroll<kLanes>([&](auto i) LFM_LAMBDA { square[i] = hn::LoadU(df, values + i * length + first); });
    transpose(df, square);
    unroll<kLanes>([&](auto i) LFM_LAMBDA { x[first + i] = square[i]; });
  }
}

/// `kBits` of each code. A run of `kRun` bytes holds that many codes in its lowest bits, the next as many above them,
/// and so on until its bytes are full. The next run starts `kStride` bytes after it.
template <size_t kOffset, size_t kRun, size_t kBits, size_t kStride = kRun>
struct Field {
  static constexpr size_t kLayers = 8 / kBits;
  static constexpr int kMask = (1 << kBits) - 1;

  /// The field of the vector of codes that `kFirst` names, moved up to bit `kTo`.
  template <size_t kFirst, int kTo = 0>
  static HWY_INLINE VU8 load(const uint8_t* span) {
    const VU8 bytes = load_bytes<kFirst>(span + kOffset);
    if constexpr (kBits == 8) {
      return bytes;
    } else if constexpr (LFM_AVX512 && shift_of(value_in(kFirst, 0)) == shift_of(value_in(kFirst, 1))) {
      static constexpr auto kMasks = table_of<uint64_t, kLanes / 2>([](size_t pair) {
        uint64_t masks = 0;
        for (size_t bit = 0; bit < kBits; ++bit) {
          masks |= uint64_t{1} << (8 * (7 - kTo - bit) + shift_of(value_in(kFirst, 2 * pair)) + bit);
        }
        return masks;
      });
      return select_bits(bytes, kMasks.data());
    } else {
      VU bits = hn::BitCast(du, bytes);
      if constexpr (kRun >= kVectorBytes) {
        constexpr int kDown = static_cast<int>(shift_of(kFirst)) - kTo;
        if constexpr (kDown > 0) bits = hn::ShiftRight<kDown>(bits);
        if constexpr (kDown < 0) bits = hn::ShiftLeft<-kDown>(bits);
      } else {
        static constexpr auto kShifts =
            table_of<uint32_t, kLanes>([](size_t lane) { return shift_of(value_in(kFirst, lane)); });
        bits = hn::Shr(bits, hn::LoadU(du, kShifts.data()));
        if constexpr (kTo > 0) bits = hn::ShiftLeft<kTo>(bits);
      }
      return hn::And(hn::BitCast(du8, bits), hn::Set(du8, static_cast<uint8_t>(kMask << kTo)));
    }
  }

  /// Writes the bits from `kFrom` up of all `codes`.
  template <int kFrom = 0, size_t kCount>
  static HWY_INLINE void store(const VI (&codes)[kCount], BlockWriter out) {
    constexpr size_t kWordBytes = HWY_MIN(kRun, 4);
    for (size_t byte = 0; byte < kCount / kLayers; byte += kWordBytes) {
      const VI* first = codes + byte / kRun * kRun * kLayers + byte % kRun;
      VI word = hn::Zero(di);
      unroll<kLayers * kWordBytes>([&](auto i) LFM_LAMBDA {
        constexpr size_t kLayer = decltype(i)::value / kWordBytes, kByte = decltype(i)::value % kWordBytes;
        const VI bits = hn::And(hn::ShiftRight<kFrom>(first[kLayer * kRun + kByte]), hn::Set(di, kMask));
        word = hn::Or(word, hn::ShiftLeft<kByte * 8 + kLayer * kBits>(bits));
      });
      out.put<kWordBytes>(kOffset + byte, word);
    }
  }

 private:
  static constexpr size_t run_of(size_t value) { return value / (kRun * kLayers); }
  static constexpr size_t shift_of(size_t value) { return value / kRun % kLayers * kBits; }

  template <size_t kFirst>
  static HWY_INLINE VU8 load_bytes(const uint8_t* field) {
    if constexpr (kFirst < kSpan) {
      return load_runs<kRun, kLayers, kStride>(field + run_of(kFirst) * kStride + kFirst % kRun);
    } else {
      static constexpr auto kWords = table_of<uint32_t, kLanes>(
          [](size_t lane) { return (run_of(value_in(kFirst, lane)) * kRun + value_in(kFirst, lane) % kRun) / 4; });
      return pick_words<kSpan / kLayers, kRun, kStride>(field, kWords.data());
    }
  }
};

/// A span has eight or sixteen scales, so they are handled eight at a time at most.
inline constexpr hn::CappedTag<float, 8> dscale;
inline constexpr size_t kScaleLanes = hn::MaxLanes(dscale);
using VScale = hn::Vec<hn::CappedTag<float, 8>>;
inline constexpr hn::Rebind<uint16_t, hn::CappedTag<float, 8>> dscale16;
inline constexpr hn::Rebind<int32_t, hn::CappedTag<float, 8>> dscale32;

HWY_INLINE VScale broadcast_half(const uint8_t* from) {
  return widen_half(dscale, hn::Set(dscale16, load_scalar<uint16_t>(from)));
}

/// The 16 bits at the same place in each of `kScaleLanes` blocks.
template <size_t kBlockBytes>
HWY_INLINE auto gather_16_bits(const uint8_t* from) {
  auto bits = hn::Zero(dscale16);
  unroll<kScaleLanes>(
      [&](auto i) LFM_LAMBDA { bits = hn::InsertLane(bits, i, load_scalar<uint16_t>(from + i * kBlockBytes)); });
  return bits;
}

/// One half float from each of a span's eight blocks, times `sign`.
template <size_t kBlockBytes>
HWY_INLINE void gather_halves(const uint8_t* from, float* out, float sign = 1) {
  unroll<8 / kScaleLanes>([&](auto i) LFM_LAMBDA {
    const VScale values = widen_half(dscale, gather_16_bits<kBlockBytes>(from + i * kScaleLanes * kBlockBytes));
    hn::Store(sign < 0 ? hn::Neg(values) : values, dscale, out + i * kScaleLanes);
  });
}

/// out[i] = factor * (signed byte i of `bytes` - kBias), for eight bytes.
template <int kBias = 0>
HWY_INLINE void scale_bytes(uint64_t bytes, VScale factor, float* out) {
  const hn::Rebind<int8_t, hn::CappedTag<float, 8>> d8;
  unroll<8 / kScaleLanes>([&](auto i) LFM_LAMBDA {
    auto values = hn::PromoteTo(dscale32, hn::LoadU(d8, reinterpret_cast<const int8_t*>(&bytes) + i * kScaleLanes));
    if constexpr (kBias != 0) values = hn::Sub(values, hn::Set(dscale32, kBias));
    hn::Store(hn::Mul(hn::ConvertTo(dscale, values), factor), dscale, out + i * kScaleLanes);
  });
}

/// What every block format declares. A value is `scale * (code - kZero) - minimum`, with a scale, and a minimum if
/// `kHasMinimum`, for each `kGroup` values. A format adds:
///  - `codes<kFirst>(span)`: one vector of unsigned codes, in the order of their values;
///  - `factors(span, out)`: the span's scales, then its minimums;
///  - what `Fitted` lists, if it can be written.
template <Type kId, size_t kValues, size_t kBytes, size_t kGroupValues, int kLargestCode, int kZeroCode>
struct BlockFormat {
  static constexpr Type kType = kId;
  static constexpr size_t kBlock = kValues, kBlockBytes = kBytes, kSpanBytes = kSpan / kValues * kBytes;
  static constexpr size_t kGroup = kGroupValues, kGroups = kSpan / kGroup;
  static constexpr int kMaxCode = kLargestCode, kZero = kZeroCode;
  static constexpr bool kHasMinimum = kZero == 0;
  /// Whether `codes` also has the order of `kByLane`. The wide small blocks are bound by memory without it.
  static constexpr bool kHasLaneOrder = LFM_AVX512 && (kValues == kSpan || kBytes <= 20);
  static constexpr size_t kFactors = kHasMinimum ? 2 * kGroups : kGroups;
};

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
