// Kernels for a few tokens. They are bound by memory, so they multiply the weights as stored, in the order stored.
#if defined(LFM_RUN_CPU_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_RUN_CPU_STREAM_INL_H
#undef LFM_RUN_CPU_STREAM_INL_H
#else
#define LFM_RUN_CPU_STREAM_INL_H
#endif

#include "lib/run/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// The hardware's prefetcher stops at each page, and does not keep enough reads in flight for one core.
template <size_t kBytes>
HWY_INLINE void prefetch_ahead(const uint8_t* from) {
  constexpr size_t kDistance = 8192;
  repeat<(kBytes + 63) / 64>([&](size_t line) LFM_LAMBDA { __builtin_prefetch(from + kDistance + 64 * line, 0, 2); });
}

/// Each row's products, still spread over the lanes. Summing many rows at once takes a fifth of the shuffles.
template <size_t kTokens>
struct RowTotals {
  VF lanes[kTokens][cpu::kUnitRows / kLanes][kLanes];

  HWY_INLINE void set(size_t token, size_t row, VF total) { lanes[token][row / kLanes][row % kLanes] = total; }

  HWY_INLINE void store(size_t rows, float* out) {
    for (size_t t = 0; t < kTokens; ++t) {
      for (size_t row = rows; row < cpu::kUnitRows; ++row) set(t, row, hn::Zero(df));
      for (size_t i = 0; i < cpu::kUnitRows / kLanes; ++i) {
        const VF sums = reduce_each(df, lanes[t][i], [](VF a, VF b) LFM_LAMBDA { return hn::Add(a, b); });
        hn::Store(sums, df, out + t * cpu::kUnitRows + i * kLanes);
      }
    }
  }
};

/// Takes several rows at once, which share each load of activations: those outgrow the L1 cache in a wide matrix.
template <class Format, size_t kTokens>
HWY_NOINLINE void stream_floats(const cpu::Unit& weights, const cpu::Packed& input, float* out) {
  constexpr size_t kRows = kLanes == 16 ? 4 : 2, kLine = 64 / Format::kValueBytes;
  const size_t runs = run_count(input.columns);
  RowTotals<kTokens> totals;
  for (int64_t top = 0; top < weights.rows; top += kRows) {
    const uint8_t* rows[kRows];
    repeat<kRows>([&](size_t i) LFM_LAMBDA {
      const int64_t row = HWY_MIN(top + static_cast<int64_t>(i), weights.rows - 1);
      rows[i] = reinterpret_cast<const uint8_t*>(weights.data) + row * weights.row_bytes;
    });
    const std::byte* ahead = top + static_cast<int64_t>(kRows) < weights.rows
                                 ? weights.data + (top + kRows) * weights.row_bytes
                                 : weights.next;
    const auto* run = reinterpret_cast<const FloatRun*>(input.data);
    VF sums[kTokens * kRows];
    repeat<kTokens * kRows>([&](size_t i) LFM_LAMBDA { sums[i] = hn::Zero(df); });
    for (size_t r = 0; r < runs; ++r, run += kTokens) {
      for (size_t first = 0; first < kSpan; first += kLine) {
        const size_t offset = (r * kSpan + first) * Format::kValueBytes;
        repeat<kRows>([&](size_t i) LFM_LAMBDA { __builtin_prefetch(ahead + i * weights.row_bytes + offset, 0, 2); });
        repeat<kLine / kLanes * kRows>([&](size_t step) LFM_LAMBDA {
          const size_t i = step % kRows, at = step / kRows * kLanes;
          const VF w = Format::load(df, rows[i] + offset + at * Format::kValueBytes);
          repeat<kTokens>([&](size_t t) LFM_LAMBDA {
            sums[t * kRows + i] = hn::MulAdd(w, hn::Load(df, run[t].words + first + at), sums[t * kRows + i]);
          });
        });
      }
    }
    repeat<kTokens * kRows>([&](size_t i) LFM_LAMBDA { totals.set(i / kRows, top + i % kRows, sums[i]); });
  }
  totals.store(weights.rows, out);
}

/// Fills any further lanes with zeros.
template <class V>
HWY_INLINE VF widen_scales(V scales) {
  if constexpr (kScaleLanes == kLanes) {
    return scales;
  } else {
    return hn::ZeroExtendVector(df, scales);
  }
}

template <class Format, size_t kTokens>
HWY_INLINE void add_in_order(const uint8_t* span, const StreamedRun* runs, const float (*scales)[Format::kGroups],
                             VF* sums) {
  unroll<kSpan / kVectorBytes>([&](auto v) LFM_LAMBDA {
    constexpr size_t kFirst = decltype(v)::value * kVectorBytes;
    const VU8 codes = codes_for_dot<Format, kFirst>(span);
    repeat<kTokens>([&](size_t t) LFM_LAMBDA {
      const VI8 inputs = hn::Load(di8, runs[t].codes + kFirst);
      VI dots;
      if constexpr (kHasQuadDot) {
        dots = quad_dot(hn::Zero(di), codes, inputs);
      } else {
        dots = sum_pairs(pair_products<Format>(codes, inputs));
      }
      VF& sum = sums[2 * t + v % 2];
      sum = hn::MulAdd(hn::ConvertTo(df, dots), repeat_entries<kFirst / Format::kGroup, Format::kGroup / 4>(scales[t]),
                       sum);
    });
  });
}

template <class Format, size_t kTokens>
HWY_INLINE void add_by_lane(const uint8_t* span, const StreamedRun* runs, const float (*scales)[Format::kGroups],
                            VF* sums) {
  VU8 codes[4];
  unroll<4>([&](auto q) LFM_LAMBDA { codes[q] = Format::template codes<kByLane + decltype(q)::value>(span); });
  repeat<kTokens>([&](size_t t) LFM_LAMBDA {
    VI dots = hn::Zero(di);
    repeat<4>([&](size_t q)
                  LFM_LAMBDA { dots = quad_dot(dots, codes[q], hn::Load(di8, runs[t].by_lane + q * kVectorBytes)); });
    sums[2 * t] = hn::MulAdd(hn::ConvertTo(df, dots), repeat_entries<0, Format::kGroup / 16>(scales[t]), sums[2 * t]);
  });
}

template <class Format, size_t kTokens>
HWY_NOINLINE void stream_blocks(const cpu::Unit& weights, const cpu::Packed& input, float* out) {
  constexpr size_t kGroups = Format::kGroups;
  const size_t runs = run_count(input.columns);
  RowTotals<kTokens> totals;
  for (int64_t row = 0; row < weights.rows; ++row) {
    const auto* span = reinterpret_cast<const uint8_t*>(weights.data) + row * weights.row_bytes;
    const auto* run = reinterpret_cast<const StreamedRun*>(input.data);
    VF sums[2 * kTokens];
    VScale offsets[kTokens];
    repeat<kTokens>([&](size_t t) LFM_LAMBDA {
      sums[2 * t] = sums[2 * t + 1] = hn::Zero(df);
      offsets[t] = hn::Zero(dscale);
    });
    for (size_t r = 0; r < runs; ++r, span += Format::kSpanBytes, run += kTokens) {
      prefetch_ahead<Format::kSpanBytes>(span);
      HWY_ALIGN float factors[Format::kFactors];
      HWY_ALIGN float scales[kTokens][kGroups];
      Format::factors(span, factors);
      repeat<kTokens * kGroups / kScaleLanes>([&](size_t i) LFM_LAMBDA {
        const size_t t = i % kTokens, at = i / kTokens * kScaleLanes;
        const auto& figures = run[t].template figures<Format::kGroup>();
        const VScale scale = hn::Load(dscale, factors + at);
        hn::Store(hn::Mul(scale, hn::Load(dscale, figures.scale + at)), dscale, scales[t] + at);
        // A zero point is a minimum of that many scales. Its constant is applied once, at the end of the row.
        const VScale minimum =
            Format::kHasMinimum ? hn::Load(dscale, factors + Format::kFactors - kGroups + at) : scale;
        if constexpr (!kSignedCodes<Format>)
          offsets[t] = hn::MulAdd(minimum, hn::Load(dscale, figures.offset + at), offsets[t]);
      });
      if constexpr (Format::kHasLaneOrder) {
        add_by_lane<Format, kTokens>(span, run, scales, sums);
      } else {
        add_in_order<Format, kTokens>(span, run, scales, sums);
      }
    }
    repeat<kTokens>([&](size_t t) LFM_LAMBDA {
      const VF products = Format::kHasLaneOrder ? sums[2 * t] : hn::Add(sums[2 * t], sums[2 * t + 1]);
      totals.set(t, row,
                 hn::MulAdd(widen_scales(offsets[t]), hn::Set(df, Format::kHasMinimum ? 1 : Format::kZero), products));
    });
  }
  totals.store(weights.rows, out);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
