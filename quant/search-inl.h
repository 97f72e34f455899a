// The searches that choose a group's scale and minimum. Each lane holds a group of its own.
#if defined(LFM_QUANT_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_SEARCH_INL_H
#undef LFM_QUANT_SEARCH_INL_H
#else
#define LFM_QUANT_SEARCH_INL_H
#endif

#include <initializer_list>

#include "quant/fields-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// Zero where the divisor is too small to matter: no half float scale reaches down there.
HWY_INLINE VF ratio(VF dividend, VF divisor) {
  return hn::IfThenElseZero(hn::Gt(hn::Abs(divisor), hn::Set(df, 1e-30F)), hn::Div(dividend, divisor));
}
HWY_INLINE VF ratio(float dividend, VF divisor) { return ratio(hn::Set(df, dividend), divisor); }

HWY_INLINE VF clamp(VF v, float low, float high) { return hn::Min(hn::Max(v, hn::Set(df, low)), hn::Set(df, high)); }

/// The value of largest magnitude, with its sign.
template <size_t kCount>
HWY_INLINE VF extreme_of(const VF* x) {
  VF low = x[0], high = x[0];
  for (size_t i = 1; i < kCount; ++i) {
    low = hn::Min(low, x[i]);
    high = hn::Max(high, x[i]);
  }
  // Adding zero drops the sign of a zero, on which the targets' minimums disagree.
  return hn::Add(hn::IfThenElse(hn::Gt(hn::Neg(low), high), low, high), hn::Zero(df));
}

/// The levels kLow to kHigh, stored from code 0 up.
template <int kLow, int kHigh>
struct EvenGrid {
  static constexpr float kFar = kLow;
  static HWY_INLINE VF level(VF v) { return nearest(clamp(v, kLow, kHigh)); }
  static HWY_INLINE VI code(VF v) { return hn::Sub(hn::ConvertTo(di, level(v)), hn::Set(di, kLow)); }
};

/// How much each value's error counts: the group's root mean square plus the value's own magnitude, times its
/// importance. Plain squared error would clip the large weights, which a model misses most.
template <size_t kCount>
HWY_INLINE void weigh(const VF* x, VF* weights) {
  VF squares = hn::Zero(df);
  for (size_t i = 0; i < kCount; ++i) squares = fused(x[i], x[i], squares);
  const VF base = hn::Sqrt(hn::Mul(squares, hn::Set(df, 1.0F / kCount)));
  for (size_t i = 0; i < kCount; ++i) weights[i] = hn::Mul(hn::Add(base, hn::Abs(x[i])), x[kSpan + i]);
}

struct Fit {
  VF scale, minimum;
};

/// Puts the extreme value at each of `reaches` times the grid's far end, rounds, and keeps the best least-squares
/// scale.
template <class Grid, size_t kCount>
HWY_INLINE VF fit_symmetric(const VF* x, const VF* weights, std::initializer_list<float> reaches) {
  const VF unit = ratio(Grid::kFar, extreme_of<kCount>(x));
  VF best = hn::Zero(df), best_gain = hn::Zero(df);
  for (const float reach : reaches) {
    const VF inverse = hn::Mul(unit, hn::Set(df, reach));
    VF sum_xl = hn::Zero(df), sum_ll = hn::Zero(df);
    for (size_t i = 0; i < kCount; ++i) {
      const VF level = Grid::level(hn::Mul(x[i], inverse)), weighted = hn::Mul(level, weights[i]);
      sum_xl = fused(weighted, x[i], sum_xl);
      sum_ll = fused(weighted, level, sum_ll);
    }
    const VF scale = ratio(sum_xl, sum_ll), gain = hn::Mul(scale, sum_xl);
    best = hn::IfThenElse(hn::Gt(gain, best_gain), scale, best);
    best_gain = hn::Max(gain, best_gain);
  }
  return best;
}

/// A trial grid: how many steps it leaves free below the lowest value and above the highest. Negative ones clip.
struct Margins {
  float below, above;
};

/// Rounds to each of `trials`, then twice more to the best so far, and keeps the best least-squares scale and minimum.
/// K-quants store the minimum without a sign, so there the grid starts at zero or below.
template <int kHigh, size_t kCount, bool kUnsignedMinimum>
HWY_INLINE Fit fit_affine(const VF* x, const VF* weights, std::initializer_list<Margins> trials) {
  const VF zero = hn::Zero(df);
  VF low = kUnsignedMinimum ? zero : x[0], high = x[0], sum_w = zero, sum_x = zero;
  for (size_t i = 0; i < kCount; ++i) {
    low = hn::Min(low, x[i]);
    high = hn::Max(high, x[i]);
    sum_w = hn::Add(sum_w, weights[i]);
    sum_x = fused(weights[i], x[i], sum_x);
  }
  const VF range = hn::Add(hn::Sub(high, low), zero), per_range = ratio(1, range), mean_x = ratio(sum_x, sum_w);
  const VF per_weight = ratio(1, sum_w);
  Fit best{hn::Mul(range, hn::Set(df, 1.0F / kHigh)), hn::Sub(zero, low)};
  VF best_gain = zero;
  const auto attempt = [&](VF inverse, VF shift) LFM_LAMBDA {
    VF sum_l = zero, sum_ll = zero, sum_xl = zero;
    for (size_t i = 0; i < kCount; ++i) {
      const VF level = EvenGrid<0, kHigh>::level(fused(x[i], inverse, shift)), weighted = hn::Mul(level, weights[i]);
      sum_l = hn::Add(sum_l, weighted);
      sum_ll = fused(weighted, level, sum_ll);
      sum_xl = fused(weighted, x[i], sum_xl);
    }
    const VF mean_l = hn::Mul(sum_l, per_weight), spread = fused(hn::Neg(mean_l), sum_l, sum_ll);
    VF scale = ratio(fused(hn::Neg(mean_l), sum_x, sum_xl), spread);
    VF minimum = fused(scale, mean_l, hn::Neg(mean_x));
    if constexpr (kUnsignedMinimum) {
      const auto negative = hn::Lt(minimum, zero);
      scale = hn::IfThenElse(negative, ratio(sum_xl, sum_ll), scale);
      minimum = hn::IfThenZeroElse(negative, minimum);
    }
    const VF gain = fused(scale, sum_xl, hn::Neg(hn::Mul(minimum, sum_x)));
    // Where all levels are alike, `spread` is rounding noise and so is the fit.
    const auto better = hn::And(hn::Gt(gain, best_gain), hn::Gt(spread, hn::Mul(sum_ll, hn::Set(df, 1e-4F))));
    best = {hn::IfThenElse(better, scale, best.scale), hn::IfThenElse(better, minimum, best.minimum)};
    best_gain = hn::IfThenElse(better, gain, best_gain);
  };
  for (const Margins& margins : trials) {
    const VF inverse = hn::Mul(per_range, hn::Set(df, kHigh - margins.below - margins.above));
    attempt(inverse, fused(hn::Neg(low), inverse, hn::Set(df, margins.below)));
  }
  for (int pass = 0; pass < 2; ++pass) attempt(ratio(1, best.scale), ratio(best.minimum, best.scale));
  return best;
}

template <class Grid, size_t kCount>
HWY_INLINE VF error_of(const VF* x, const VF* weights, Fit fit) {
  const VF inverse = ratio(1, fit.scale);
  VF sum = hn::Zero(df);
  for (size_t i = 0; i < kCount; ++i) {
    const VF raised = hn::Add(x[i], fit.minimum);
    const VF error = fused(Grid::level(hn::Mul(raised, inverse)), hn::Neg(fit.scale), raised);
    sum = fused(hn::Mul(error, weights[i]), error, sum);
  }
  return sum;
}

template <class Grid, size_t kCount>
HWY_INLINE void round_to_codes(const VF* x, Fit fit, VI* codes) {
  const VF inverse = ratio(1, fit.scale);
  for (size_t i = 0; i < kCount; ++i) codes[i] = Grid::code(hn::Mul(hn::Add(x[i], fit.minimum), inverse));
}

/// A block as numbers, before it is packed. A format that is searched adds to `BlockFormat`:
///  - `Grid`, and `fit(x, weights)` for one group;
///  - `kLowestScale` and `kHighestScale`, if its groups have integer scales (and minimums) in units of a half float;
///  - `store(block, out)`.
template <size_t kValues, size_t kGroups>
struct Fitted {
  Fit units;  ///< Of a block that is one group, its scale and minimum.
  VI scales[kGroups], minimums[kGroups], codes[kValues];
};

template <class Format>
inline constexpr size_t kBlockGroups = Format::kBlock / Format::kGroup;
template <class Format>
using FittedAs = Fitted<Format::kBlock, kBlockGroups<Format>>;

HWY_INLINE Fit as_halves(Fit fit) { return {as_half(fit.scale), as_half(fit.minimum)}; }

HWY_INLINE Fit times(Fit integers, Fit units) {
  return {hn::Mul(integers.scale, units.scale), hn::Mul(integers.minimum, units.minimum)};
}

template <class Format>
HWY_NOINLINE Fit fit_group(const VF* x) {
  VF weights[Format::kGroup];
  weigh<Format::kGroup>(x, weights);
  return Format::fit(x, weights);
}

/// Fits each group by itself, into `wanted`, and gives the units that reach the largest of them.
template <class Format>
HWY_INLINE Fit fit_units(const VF* x, Fit* wanted) {
  constexpr size_t kGroups = kBlockGroups<Format>;
  VF scales[kGroups], minimums[kGroups];
  for (size_t g = 0; g < kGroups; ++g) {
    wanted[g] = fit_group<Format>(x + g * Format::kGroup);
    scales[g] = wanted[g].scale;
    minimums[g] = wanted[g].minimum;
  }
  const VF share = hn::Set(df, 1.0F / (Format::kLowestScale < 0 ? Format::kLowestScale : Format::kHighestScale));
  return as_halves({hn::Mul(extreme_of<kGroups>(scales), share),
                    Format::kHasMinimum ? hn::Mul(extreme_of<kGroups>(minimums), share) : hn::Zero(df)});
}

/// The minimum that, after a change of scale, leaves the grid's middle where `wanted` put it.
template <class Format>
HWY_INLINE VF centred_minimum(Fit wanted, VF scale_change) {
  return fused(scale_change, hn::Set(df, Format::kMaxCode * 0.5F), wanted.minimum);
}

/// The integers that lie so many steps from the wanted scale and minimum.
template <class Format>
HWY_INLINE Fit integers_near(Fit wanted, Fit units, float scale_steps, float minimum_steps) {
  using Integers = EvenGrid<Format::kLowestScale, Format::kHighestScale>;
  Fit integers{Integers::level(hn::Add(ratio(wanted.scale, units.scale), hn::Set(df, scale_steps))), hn::Zero(df)};
  if constexpr (Format::kHasMinimum) {
    const VF moved = centred_minimum<Format>(wanted, fused(integers.scale, units.scale, hn::Neg(wanted.scale)));
    integers.minimum = Integers::level(hn::Add(ratio(moved, units.minimum), hn::Set(df, minimum_steps)));
  }
  return integers;
}

/// Keeps, in each lane, the trial with the least error.
struct BestFit {
  Fit fit{hn::Zero(df), hn::Zero(df)};
  VF least = hn::Set(df, HUGE_VALF);

  HWY_INLINE BestFit() {}

  HWY_INLINE void offer(Fit trial, VF error) {
    const auto better = hn::Lt(error, least);
    fit = {hn::IfThenElse(better, trial.scale, fit.scale), hn::IfThenElse(better, trial.minimum, fit.minimum)};
    least = hn::IfThenElse(better, error, least);
  }
};

/// `x[i]` holds value i of each block, and `x[kSpan + i]` its importance.
template <class Format>
HWY_INLINE void search_block(const VF* x, BlockWriter out) {
  using Grid = typename Format::Grid;
  constexpr size_t kGroup = Format::kGroup;
  FittedAs<Format> block;
  if constexpr (kBlockGroups<Format> == 1) {
    block.units = as_halves(fit_group<Format>(x));
    round_to_codes<Grid, kGroup>(x, block.units, block.codes);
  } else {
    Fit wanted[kBlockGroups<Format>];
    block.units = fit_units<Format>(x, wanted);
    for (size_t g = 0; g < kBlockGroups<Format>; ++g, x += kGroup) {
      VF weights[kGroup];
      weigh<kGroup>(x, weights);
      // The integers on both sides of the wanted scale and minimum are tried against the true error.
      BestFit best;
      for (int trial = 0; trial < (Format::kHasMinimum ? 4 : 2); ++trial) {
        const Fit integers = integers_near<Format>(wanted[g], block.units, trial % 2 - 0.5F, trial < 2 ? -0.5F : 0.5F);
        best.offer(integers, error_of<Grid, kGroup>(x, weights, times(integers, block.units)));
      }
      block.scales[g] = hn::ConvertTo(di, best.fit.scale);
      block.minimums[g] = hn::ConvertTo(di, best.fit.minimum);
      round_to_codes<Grid, kGroup>(x, times(best.fit, block.units), block.codes + g * kGroup);
    }
  }
  Format::store(block, out);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
