// Activations in the three forms that kernels read. The runs of all tokens lie together, one run after another.
#if defined(LFM_RUN_CPU_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_RUN_CPU_PACK_INL_H
#undef LFM_RUN_CPU_PACK_INL_H
#else
#define LFM_RUN_CPU_PACK_INL_H
#endif

#include "lib/run/cpu/matmul.h"
#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

static_assert(kSpan == cpu::kRunValues);

struct FloatRun {
  static constexpr size_t kWords = kSpan;
  alignas(64) float words[kWords];
};

/// Each word holds two values.
struct BfloatRun {
  static constexpr size_t kWords = kSpan / 2;
  alignas(64) float words[kWords];
};

/// What a kernel needs to know about each group of activations that shares a weight scale.
template <size_t kCount>
struct GroupFigures {
  float scale[kCount];
  float offset[kCount];       ///< Minus the sum of the values, which a weight group's minimum multiplies.
  int32_t minus_sum[kCount];  ///< The same for the codes, which a zero point multiplies.
};

/// Signed bytes with a scale for every 32. That is finer than llama.cpp's 256 for K-quants, so an outlier costs less.
struct Int8Run {
  alignas(64) int8_t codes[kSpan];
  alignas(64) GroupFigures<8> of_32;
  alignas(64) GroupFigures<16> of_16;

  template <size_t kGroup>
  HWY_INLINE const auto& figures() const {
    if constexpr (kGroup == 32) {
      return of_32;
    } else {
      return of_16;
    }
  }
};

/// For the streaming kernels: also the codes in the order of `kByLane`.
struct StreamedRun : Int8Run {
  alignas(64) int8_t by_lane[LFM_AVX512 ? kSpan : 1];
};

HWY_INLINE size_t run_count(int64_t columns) { return (columns + kSpan - 1) / kSpan; }

HWY_INLINE void pack(const float* values, FloatRun& run) { std::memcpy(run.words, values, sizeof run.words); }

HWY_INLINE void pack(const float* values, BfloatRun& run) {
  for (size_t i = 0; i < kSpan; i += kLanes) {
    FloatFormat<Type::BF16>::store(df, hn::LoadU(df, values + i), reinterpret_cast<uint8_t*>(run.words) + 2 * i);
  }
}

/// Lane i of the result is `combine` over the lanes of `v[i]`.
template <class D, class Combine>
HWY_INLINE hn::Vec<D> reduce_each(D d, hn::Vec<D> (&v)[kLanes], const Combine& combine) {
  repeat<kLanes - 1>([&](size_t i) LFM_LAMBDA {
    // A tree in heap order: the first half of the steps pairs the inputs, and the later ones pair earlier results.
    const size_t left = 2 * i % kLanes;
    v[i] = combine(hn::ConcatEven(d, v[left + 1], v[left]), hn::ConcatOdd(d, v[left + 1], v[left]));
  });
  return v[kLanes - 2];
}

HWY_INLINE void pack(const float* values, Int8Run& run) {
  constexpr size_t kPer16 = 16 / kLanes;
  // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
  HWY_ALIGN float inverse[16];
  for (size_t first = 0; first < 16; first += kLanes) {
    VI peaks[kLanes];
    repeat<kLanes>([&](size_t i) LFM_LAMBDA {
      peaks[i] = hn::Zero(di);
      repeat<kPer16>([&](size_t j) LFM_LAMBDA {
        peaks[i] = hn::Max(peaks[i], hn::BitCast(di, hn::Abs(hn::LoadU(df, values + (first + i) * 16 + j * kLanes))));
      });
    });
    const VI halves = reduce_each(di, peaks, [](VI a, VI b) LFM_LAMBDA { return hn::Max(a, b); });
    const VF peak = hn::BitCast(df, hn::Max(halves, hn::Reverse2(di, halves)));
    hn::Store(hn::Mul(peak, hn::Set(df, 1.0F / 127)), df, run.of_16.scale + first);
    hn::Store(ratio(127, peak), df, inverse + first);
  }
  for (size_t first = 0; first < 16; first += kLanes) {
    VI sums[kLanes];
    repeat<kLanes>([&](size_t i) LFM_LAMBDA {
      sums[i] = hn::Zero(di);
      repeat<kPer16>([&](size_t j) LFM_LAMBDA {
        const size_t at = (first + i) * 16 + j * kLanes;
        const VI code = hn::NearestInt(hn::Mul(hn::LoadU(df, values + at), hn::Set(df, inverse[first + i])));
        const hn::Rebind<int8_t, hn::ScalableTag<float>> d8;
        hn::StoreU(hn::DemoteTo(d8, code), d8, run.codes + at);
        sums[i] = hn::Sub(sums[i], code);
      });
    });
    const VI sum = reduce_each(di, sums, [](VI a, VI b) LFM_LAMBDA { return hn::Add(a, b); });
    hn::Store(sum, di, run.of_16.minus_sum + first);
    hn::Store(hn::Mul(hn::ConvertTo(df, sum), hn::Load(df, run.of_16.scale + first)), df, run.of_16.offset + first);
  }
  for (size_t g = 0; g < 8; ++g) {
    run.of_32.scale[g] = run.of_16.scale[2 * g];
    run.of_32.offset[g] = run.of_16.offset[2 * g] + run.of_16.offset[2 * g + 1];
    run.of_32.minus_sum[g] = static_cast<uint32_t>(run.of_16.minus_sum[2 * g]) + run.of_16.minus_sum[2 * g + 1];
  }
}

HWY_INLINE void pack(const float* values, StreamedRun& run) {
  pack(values, static_cast<Int8Run&>(run));
  for (size_t i = 0; i < sizeof run.by_lane / 4; ++i)
    std::memcpy(run.by_lane + 4 * i, run.codes + value_in(kByLane + i / 16, i % 16), 4);
}

template <class Run>
HWY_NOINLINE void pack_runs(const float* row, int64_t token, const cpu::Packed& into) {
  Run* run = reinterpret_cast<Run*>(into.data) + token;
  float padded[kSpan];
  for (int64_t left = into.columns; left > 0; left -= kSpan, row += kSpan, run += into.tokens) {
    if (left < cpu::kRunValues) {
      std::memset(padded, 0, sizeof padded);
      row = static_cast<const float*>(std::memcpy(padded, row, left * sizeof(float)));
    }
    pack(row, *run);
  }
}

/// Without a four-way dot product, codes of eight bits would overflow 16-bit sums, so they are multiplied as signed.
template <class Format>
inline constexpr bool kSignedCodes = !kHasQuadDot && Format::kMaxCode > 127;

/// A vector of codes, as the dot products of this target want them.
template <class Format, size_t kFirst>
HWY_INLINE VU8 codes_for_dot(const uint8_t* span) {
  const VU8 codes = Format::template codes<kFirst>(span);
  return kSignedCodes<Format> ? hn::Xor(codes, hn::Set(du8, 0x80)) : codes;
}

template <class Format>
HWY_INLINE VI16 pair_products(VU8 codes, VI8 inputs) {
  return kSignedCodes<Format> ? signed_pair_dot(hn::BitCast(di8, codes), inputs) : pair_dot(codes, inputs);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
