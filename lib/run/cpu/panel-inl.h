// Kernels for many tokens. A piece of the matrix is unpacked into a panel that stays in the L1 cache, with one row in
// each lane, and a tile of registers then multiplies it with broadcast activations.
#if defined(LFM_RUN_CPU_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_RUN_CPU_PANEL_INL_H
#undef LFM_RUN_CPU_PANEL_INL_H
#else
#define LFM_RUN_CPU_PANEL_INL_H
#endif

#include <algorithm>

#include "lib/run/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

inline constexpr size_t kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;

using Rows = const uint8_t* [kLanes];

/// Transposes `load(row)` of `kLanes` rows into the first `kCount` entries of one column of a panel.
template <size_t kCount = kLanes, class D, class Load>
HWY_INLINE void put_square(D d, const Load& load, hn::Vec<D> (*entries)[kPanelVectors], size_t column) {
  hn::Vec<D> square[kLanes];
  repeat<kLanes>([&](size_t row) LFM_LAMBDA { square[row] = load(row); });
  transpose(d, square);
  repeat<kCount>([&](size_t i) LFM_LAMBDA { entries[i][column] = square[i]; });
}

/// Fetches share `step` of `kSteps` of the next tile's activations. A tile reads them crosswise, which the hardware's
/// prefetcher cannot follow.
template <size_t kCount, size_t kSteps, class Run>
HWY_INLINE void prefetch_runs(const Run* runs, size_t step) {
  constexpr size_t kBytes = kCount * sizeof(Run) / kSteps;
  const char* first = reinterpret_cast<const char*>(runs + kCount) + step * kBytes;
  repeat<(kBytes + 63) / 64>([&](size_t line) LFM_LAMBDA { __builtin_prefetch(first + 64 * line, 0, 2); });
}

/// One run of float weights. With `BfloatRun`, a lane holds two of them.
template <class Run>
struct FloatPanel {
  using Input = Run;
  static constexpr size_t kTokens = kLanes == 16 ? 12 : 6, kRuns = 1;
  static constexpr bool kPairs = std::is_same_v<Run, BfloatRun>;

  VF words[Run::kWords][kPanelVectors];

  template <class Format>
  HWY_NOINLINE void unpack(const Rows& rows, size_t column) {
    using Word = std::conditional_t<kPairs, FloatFormat<Type::F32>, Format>;
    for (size_t first = 0; first < Run::kWords; first += kLanes) {
      put_square(
          df, [&](size_t row) LFM_LAMBDA { return Word::load(df, rows[row] + first * Word::kValueBytes); },
          words + first, column);
    }
  }

  template <size_t kCount>
  HWY_INLINE void multiply(const Run* runs, size_t values, VF (&sums)[kCount][kPanelVectors]) const {
#pragma GCC unroll 2
    for (size_t k = 0; k < values * Run::kWords / kSpan; ++k) {
      prefetch_runs<kCount, Run::kWords>(runs, k);
      const VF weights[kPanelVectors] = {words[k][0], words[k][1]};
      repeat<kCount>([&](size_t t) LFM_LAMBDA {
        const VF x = hn::Set(df, runs[t].words[k]);
        repeat<kPanelVectors>([&](size_t v) LFM_LAMBDA {
          if constexpr (kPairs) {
            sums[t][v] = bfloat_dot(sums[t][v], weights[v], x);
          } else {
            sums[t][v] = hn::MulAdd(weights[v], x, sums[t][v]);
          }
        });
      });
    }
  }
};

/// One run of any block format: a lane holds four codes, whatever their width was.
template <class Format>
struct BlockPanel {
  using Input = Int8Run;
  static constexpr size_t kTokens = kHasQuadDot ? 6 : 4, kRuns = 2;
  static constexpr size_t kSteps = Format::kGroup / 4;

  VU quads[kSpan / 4][kPanelVectors];
  VF factors[Format::kFactors][kPanelVectors];

  template <class>
  HWY_NOINLINE void unpack(const Rows& rows, size_t column) {
    unroll<kSpan / kVectorBytes>([&](auto v) LFM_LAMBDA {
      constexpr size_t kFirst = decltype(v)::value * kVectorBytes;
      put_square(
          du, [&](size_t row) LFM_LAMBDA { return hn::BitCast(du, codes_for_dot<Format, kFirst>(rows[row])); },
          quads + kFirst / 4, column);
    });
    HWY_ALIGN float by_row[kLanes][HWY_MAX(Format::kFactors, kLanes)];
    for (size_t row = 0; row < kLanes; ++row) {
      Format::factors(rows[row], by_row[row]);
      for (size_t i = Format::kFactors; i < kLanes; i += kScaleLanes)
        hn::Store(hn::Zero(dscale), dscale, by_row[row] + i);
    }
    for (size_t first = 0; first < Format::kFactors; first += kLanes) {
      put_square<HWY_MIN(Format::kFactors, kLanes)>(
          df, [&](size_t row) LFM_LAMBDA { return hn::Load(df, by_row[row] + first); }, factors + first, column);
    }
  }

  template <size_t kCount>
  HWY_INLINE void multiply(const Int8Run* runs, size_t values, VF (&sums)[kCount][kPanelVectors]) const {
    for (size_t g = 0; g < values / Format::kGroup; ++g) {
      prefetch_runs<kCount, Format::kGroups>(runs, g);
      VI dots[kCount][kPanelVectors];
      dot_group(runs, g, dots);
      repeat<kCount>([&](size_t t) LFM_LAMBDA {
        const auto& figures = runs[t].template figures<Format::kGroup>();
        repeat<kPanelVectors>([&](size_t v) LFM_LAMBDA {
          const VF scale = hn::Mul(factors[g][v], hn::Set(df, figures.scale[g]));
          if constexpr (Format::kHasMinimum) {
            sums[t][v] = hn::MulAdd(factors[Format::kGroups + g][v], hn::Set(df, figures.offset[g]), sums[t][v]);
          }
          sums[t][v] = hn::MulAdd(hn::ConvertTo(df, dots[t][v]), scale, sums[t][v]);
        });
      });
    }
  }

 private:
  /// The exact integer products of one group, with the zero point taken out.
  template <size_t kCount>
  HWY_INLINE void dot_group(const Int8Run* runs, size_t g, VI (&dots)[kCount][kPanelVectors]) const {
    // Narrow codes let several products be summed in 16 bits before they are widened.
    constexpr size_t kChain =
        kHasQuadDot || kSignedCodes<Format> ? 1 : HWY_MIN(kSteps, 32767 / (2 * 127 * Format::kMaxCode));
    constexpr bool kHasZero = Format::kZero != 0 && !kSignedCodes<Format>;
    repeat<kCount>([&](size_t t) LFM_LAMBDA {
      dots[t][0] = hn::Zero(di);
      if constexpr (kHasZero) {
        const VI minus_sum = hn::Set(di, runs[t].template figures<Format::kGroup>().minus_sum[g]);
        dots[t][0] = hn::ShiftLeft<__builtin_ctz(Format::kZero)>(minus_sum);
      }
      dots[t][1] = dots[t][0];
    });
    VI16 pairs[kCount][kPanelVectors] = {};
    repeat<kSteps>([&](size_t step) LFM_LAMBDA {
      const size_t link = step % kChain, k = g * kSteps + step;
      const VU8 codes[kPanelVectors] = {hn::BitCast(du8, quads[k][0]), hn::BitCast(du8, quads[k][1])};
      repeat<kCount>([&](size_t t) LFM_LAMBDA {
        const VI8 x = hn::BitCast(di8, hn::Set(di, load_scalar<int32_t>(runs[t].codes + 4 * k)));
        repeat<kPanelVectors>([&](size_t v) LFM_LAMBDA {
          if constexpr (kHasQuadDot) {
            dots[t][v] = quad_dot(dots[t][v], codes[v], x);
          } else {
            const VI16 products = pair_products<Format>(codes[v], x);
            pairs[t][v] = link == 0 ? products : hn::Add(pairs[t][v], products);
            if (link + 1 < kChain) {
              pin(pairs[t][v]);
            } else {
              dots[t][v] = hn::Add(dots[t][v], sum_pairs(pairs[t][v]));
              if (step + 1 < kSteps) pin(dots[t][v]);
            }
          }
        });
      });
    });
  }
};

/// Adds the product of `panels`, which cover `values` columns, with `kCount` tokens to `out`.
template <size_t kCount, class Panel>
HWY_NOINLINE void multiply_tile(const Panel* panels, const typename Panel::Input* runs, size_t tokens, size_t values,
                                bool first, float* out) {
  VF sums[kCount][kPanelVectors];
  const auto each = [&](const auto& body) LFM_LAMBDA {
    repeat<kCount * kPanelVectors>([&](size_t i) LFM_LAMBDA {
      body(sums[i / kPanelVectors][i % kPanelVectors],
           out + i / kPanelVectors * cpu::kUnitRows + i % kPanelVectors * kLanes);
    });
  };
  each([&](VF& sum, const float* at) LFM_LAMBDA { sum = first ? hn::Zero(df) : hn::Load(df, at); });
  for (size_t done = 0; done < values; done += kSpan, ++panels, runs += tokens)
    panels->multiply(runs, HWY_MIN(kSpan, values - done), sums);
  each([&](VF& sum, float* at) LFM_LAMBDA { hn::Store(sum, df, at); });
}

/// Covers `count` tokens with tiles of `kCount`, and the rest with smaller ones.
template <size_t kCount, class Tile>
HWY_INLINE void for_tiles(size_t first, size_t count, const Tile& tile) {
  for (; first + kCount <= count; first += kCount) tile(first, std::integral_constant<size_t, kCount>());
  if constexpr (kCount > 1) for_tiles<(kCount > 8 ? 8 : kCount > 4 ? 4 : kCount / 2)>(first, count, tile);
}

template <class Panel, class Format>
HWY_NOINLINE void multiply_panels(const cpu::Unit& weights, const cpu::Packed& input, float* out) {
  const size_t tokens = input.tokens, columns = (input.columns + 31) / 32 * 32;
  constexpr size_t kChunk = Panel::kRuns * kSpan;
  // The next unit's weights are fetched a few lines per tile, so that memory and arithmetic overlap.
  const size_t tiles = (weights.rows + kPanelRows - 1) / kPanelRows * ((columns + kChunk - 1) / kChunk) *
                       ((tokens + Panel::kTokens - 1) / Panel::kTokens);
  const size_t ahead_per_tile = weights.rows * weights.row_bytes / tiles + 1;
  const std::byte *ahead = weights.next, *ahead_end = ahead + weights.rows * weights.row_bytes;
  Panel panels[Panel::kRuns];
  for (size_t left = 0; left < columns; left += kChunk) {
    for (int64_t top = 0; top < weights.rows; top += kPanelRows) {
      float* block = out + top / cpu::kUnitRows * cpu::kUnitRows * tokens + top % cpu::kUnitRows;
      const size_t values = std::min(kChunk, columns - left);
      for (size_t i = 0; i < kPanelVectors * run_count(values); ++i) {
        const size_t column = i % kPanelVectors, run = i / kPanelVectors;
        Rows rows;
        for (size_t lane = 0; lane < kLanes; ++lane) {
          const int64_t row = std::min<int64_t>(top + column * kLanes + lane, weights.rows - 1);
          rows[lane] = reinterpret_cast<const uint8_t*>(weights.data) + row * weights.row_bytes +
                       (left / kSpan + run) * Format::kSpanBytes;
        }
        panels[run].template unpack<Format>(rows, column);
      }
      const auto* runs = reinterpret_cast<const typename Panel::Input*>(input.data) + left / kSpan * tokens;
      for_tiles<Panel::kTokens>(0, tokens, [&](size_t token, auto count) LFM_LAMBDA {
        for (const std::byte* end = std::min(ahead + ahead_per_tile, ahead_end); ahead < end; ahead += 64)
          __builtin_prefetch(ahead, 0, 2);
        multiply_tile<decltype(count)::value>(panels, runs + token, tokens, values, left == 0,
                                              block + token * cpu::kUnitRows);
      });
    }
  }
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
