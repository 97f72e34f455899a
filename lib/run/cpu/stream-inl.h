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
  constexpr size_t kDistance = 4096;
  repeat<(kBytes + 63) / 64>([&](size_t line) LFM_LAMBDA { __builtin_prefetch(from + kDistance + 64 * line, 0, 3); });
}

template <class Format, size_t kTokens>
HWY_NOINLINE void stream_floats(const cpu::Unit& weights, const cpu::Packed& input, float* out) {
  constexpr size_t kChains = kLanes == 16 ? 4 : 2;
  const size_t runs = run_count(input.columns);
  for (int64_t row = 0; row < weights.rows; ++row) {
    const auto* span = reinterpret_cast<const uint8_t*>(weights.data) + row * weights.row_bytes;
    const auto* run = reinterpret_cast<const FloatRun*>(input.data);
    VF sums[kTokens * kChains];
    repeat<kTokens * kChains>([&](size_t i) LFM_LAMBDA { sums[i] = hn::Zero(df); });
    for (size_t r = 0; r < runs; ++r, span += Format::kSpanBytes, run += kTokens) {
      for (size_t first = 0; first < kSpan; first += 64) {
        prefetch_ahead<64 * Format::kValueBytes>(span + first * Format::kValueBytes);
        repeat<64 / kLanes>([&](size_t v) LFM_LAMBDA {
          const VF w = Format::load(df, span + (first + v * kLanes) * Format::kValueBytes);
          repeat<kTokens>([&](size_t t) LFM_LAMBDA {
            VF& sum = sums[t * kChains + v % kChains];
            sum = hn::MulAdd(w, hn::Load(df, run[t].words + first + v * kLanes), sum);
          });
        });
      }
    }
    repeat<kTokens>([&](size_t t) LFM_LAMBDA {
      VF total = sums[t * kChains];
      repeat<kChains - 1>([&](size_t i) LFM_LAMBDA { total = hn::Add(total, sums[t * kChains + i + 1]); });
      out[t * cpu::kUnitRows + row] = sum_of(total);
    });
  }
}

template <class Format, size_t kTokens>
HWY_NOINLINE void stream_blocks(const cpu::Unit& weights, const cpu::Packed& input, float* out) {
  constexpr size_t kGroups = Format::kGroups;
  const size_t runs = run_count(input.columns);
  for (int64_t row = 0; row < weights.rows; ++row) {
    const auto* span = reinterpret_cast<const uint8_t*>(weights.data) + row * weights.row_bytes;
    const auto* run = reinterpret_cast<const Int8Run*>(input.data);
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
      unroll<kSpan / kVectorBytes>([&](auto v) LFM_LAMBDA {
        constexpr size_t kFirst = decltype(v)::value * kVectorBytes;
        const VU8 codes = codes_for_dot<Format, kFirst>(span);
        repeat<kTokens>([&](size_t t) LFM_LAMBDA {
          const VI8 inputs = hn::Load(di8, run[t].codes + kFirst);
          VI dots;
          if constexpr (kHasQuadDot) {
            dots = quad_dot(hn::Zero(di), codes, inputs);
          } else {
            dots = sum_pairs(pair_products<Format>(codes, inputs));
          }
          VF& sum = sums[2 * t + v % 2];
          sum = hn::MulAdd(hn::ConvertTo(df, dots),
                           repeat_entries<kFirst / Format::kGroup, Format::kGroup / 4>(scales[t]), sum);
        });
      });
    }
    repeat<kTokens>([&](size_t t) LFM_LAMBDA {
      const float offset = hn::GetLane(hn::SumOfLanes(dscale, offsets[t])) * (Format::kHasMinimum ? 1 : Format::kZero);
      out[t * cpu::kUnitRows + row] = sum_of(hn::Add(sums[2 * t], sums[2 * t + 1])) + offset;
    });
  }
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
