#include "quant/feedback.h"

#include <stdexcept>

#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/feedback.cpp"
#include <hwy/foreach_target.h>

#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// Each rounding waits for the one before it, so several trials run side by side.
constexpr size_t kTogether = 4;

/// The part of a `Feedback` that lies within one group.
struct GroupFeedback {
  const float *weights, *carry;
  size_t stride;
};

/// Rounds a group in order under each of `fits`. Gives each one's cost, and each value's error when its turn came.
template <class Grid, size_t kGroup>
HWY_NOINLINE void round_in_turn(const VF* x, GroupFeedback group, const Fit* fits, VF (*errors)[kTogether], VF* costs) {
  VF inverses[kTogether], sums[kTogether];
  repeat<kTogether>([&](size_t t) LFM_LAMBDA {
    inverses[t] = ratio(1, fits[t].scale);
    sums[t] = hn::Zero(df);
  });
  for (size_t i = 0; i < kGroup; ++i) {
    VF raised[kTogether];
    repeat<kTogether>([&](size_t t) LFM_LAMBDA { raised[t] = hn::Add(x[i], fits[t].minimum); });
    for (size_t k = 0; k < i; ++k) {
      const VF share = hn::Set(df, group.carry[k * group.stride + i]);
      repeat<kTogether>([&](size_t t) LFM_LAMBDA { raised[t] = hn::NegMulAdd(errors[k][t], share, raised[t]); });
    }
    repeat<kTogether>([&](size_t t) LFM_LAMBDA {
      const VF error = hn::NegMulAdd(Grid::level(hn::Mul(raised[t], inverses[t])), fits[t].scale, raised[t]);
      errors[i][t] = error;
      sums[t] = hn::MulAdd(hn::Mul(error, hn::Set(df, group.weights[i])), error, sums[t]);
    });
  }
  repeat<kTogether>([&](size_t t) LFM_LAMBDA { costs[t] = sums[t]; });
}

template <class Format>
constexpr int kTrials = Format::kHasMinimum           ? 36
                        : Format::kType == Type::Q8_0 ? 4
                                                      : 24;

/// The numbers to store for one trial: a square of steps around `wanted`, or a row of them and a shorter one with the
/// scale's sign turned, since the grids are lopsided.
template <class Format>
HWY_INLINE Fit trial_near(Fit wanted, Fit units, int trial) {
  const bool turns = !Format::kHasMinimum && trial >= 16;
  const int row = trial / 6;
  const float scale_steps = Format::kHasMinimum    ? trial % 6 - 2.5F
                            : turns                ? trial - 18.5F
                            : kTrials<Format> == 4 ? trial
                                                   : trial - 7.5F;
  const float minimum_steps = row - 2.5F;
  if (turns) wanted.scale = hn::Neg(wanted.scale);
  if constexpr (kBlockGroups < Format >> 1) {
    // A step is away from zero, whatever the integer's sign.
    const VF step = hn::CopySignToAbs(hn::Abs(units.scale), wanted.scale);
    if constexpr (Format::kHasMinimum) return integers_near<Format>(wanted, units, scale_steps, minimum_steps);
    return integers_near<Format>({hn::MulAdd(step, hn::Set(df, scale_steps), wanted.scale), wanted.minimum}, units, 0,
                                 0);
  } else {
    // A step moves the grid's ends by about a seventh of a level.
    constexpr float kLevels = Format::kType == Type::IQ4_NL ? 16 : Format::kMaxCode + 1;
    const VF change = hn::Mul(wanted.scale, hn::Set(df, scale_steps * 0.28F / kLevels));
    const VF minimum =
        hn::MulAdd(wanted.scale, hn::Set(df, minimum_steps * 0.14F), centred_minimum<Format>(wanted, change));
    return as_halves({hn::Add(wanted.scale, change), Format::kHasMinimum ? minimum : hn::Zero(df)});
  }
}

/// Passes the errors of the `count` values from `first` on to all later ones.
inline HWY_NOINLINE void pass_on(const Feedback& feedback, size_t first, size_t count, const VF (*errors)[kTogether],
                                 VF* x) {
  constexpr size_t kTargets = 8;
  const size_t columns = feedback.weights.size();
  for (size_t j = first + count; j < columns; j += kTargets) {
    VF sums[kTargets];
    repeat<kTargets>([&](size_t t) LFM_LAMBDA { sums[t] = x[j + t]; });
    for (size_t k = 0; k < count; ++k) {
      const float* shares = &feedback.carry[(first + k) * columns + j];
      repeat<kTargets>([&](size_t t)
                           LFM_LAMBDA { sums[t] = hn::NegMulAdd(errors[k][0], hn::Set(df, shares[t]), sums[t]); });
    }
    repeat<kTargets>([&](size_t t) LFM_LAMBDA { x[j + t] = sums[t]; });
  }
}

/// `x` holds one row in each lane, and the weights `kSpan` further on.
template <class Format>
HWY_NOINLINE float round_lanes(VF* x, const Feedback& feedback, uint8_t* bytes) {
  using Grid = typename Format::Grid;
  constexpr size_t kGroup = Format::kGroup;
  constexpr bool kTwoLevels = kBlockGroups < Format >> 1;
  const size_t columns = feedback.weights.size();
  FittedAs<Format> block;
  block.units = {hn::Zero(df), hn::Zero(df)};
  if constexpr (kTwoLevels) {
    Fit unused[kBlockGroups<Format>];
    block.units = fit_units<Format>(x, unused);
  }
  const auto grid_of = [&](Fit stored) LFM_LAMBDA { return kTwoLevels ? times(stored, block.units) : stored; };
  VF total = hn::Zero(df);
  for (size_t first = 0; first < columns; first += kGroup) {
    const GroupFeedback group{&feedback.weights[first], &feedback.carry[first * columns + first], columns};
    const Fit wanted = fit_group<Format>(x + first);
    Fit stored[kTogether], fits[kTogether];
    VF errors[kGroup][kTogether], costs[kTogether];
    BestFit best;
    for (int trial = 0; trial < kTrials<Format>; trial += kTogether) {
      for (size_t t = 0; t < kTogether; ++t) {
        stored[t] = trial_near<Format>(wanted, block.units, trial + static_cast<int>(t));
        fits[t] = grid_of(stored[t]);
      }
      round_in_turn<Grid, kGroup>(x + first, group, fits, errors, costs);
      for (size_t t = 0; t < kTogether; ++t) best.offer(stored[t], costs[t]);
    }
    for (Fit& fit : fits) fit = grid_of(best.fit);
    round_in_turn<Grid, kGroup>(x + first, group, fits, errors, costs);
    total = hn::Add(total, costs[0]);
    for (size_t i = 0; i < kGroup; ++i) {
      VF value = hn::Sub(x[first + i], errors[i][0]);
      for (size_t k = 0; k < i; ++k)
        value = hn::NegMulAdd(errors[k][0], hn::Set(df, group.carry[k * columns + i]), value);
      round_to_codes<Grid, 1>(&value, fits[0], block.codes + (first + i) % Format::kBlock);
    }
    pass_on(feedback, first, kGroup, errors, x);

    const size_t place = first / kGroup;
    if constexpr (kTwoLevels) {
      block.scales[place] = hn::ConvertTo(di, best.fit.scale);
      block.minimums[place] = hn::ConvertTo(di, best.fit.minimum);
    } else {
      block.units = best.fit;
      Format::store(block, {bytes + place * Format::kBlockBytes, columns / kGroup * Format::kBlockBytes});
    }
  }
  if constexpr (kTwoLevels) Format::store(block, {bytes, Format::kBlockBytes});
  return hn::GetLane(hn::SumOfLanes(df, total));
}

/// Negative if the type cannot be written.
double feedback_kernel(Type type, const Feedback& feedback, const float* values, size_t rows, uint8_t* bytes) {
  const size_t columns = feedback.weights.size(), row_bytes = bytes_for(type, columns);
  double cost = 0;
  VF x[2 * kSpan];
  for (size_t i = 0; i < columns; ++i) x[kSpan + i] = hn::Set(df, feedback.weights[i]);
  for (size_t row = 0; row < rows; row += kLanes) {
    const size_t count = HWY_MIN(kLanes, rows - row);
    float padded[kLanes * kSpan];
    uint8_t encoded[kLanes * Q8_0::kSpanBytes];
    std::memcpy(padded, values + row * columns, count * columns * sizeof(float));
    std::memset(padded + count * columns, 0, (kLanes - count) * columns * sizeof(float));
    spread_blocks(padded, columns, x);
    bool done = false;
    visit_block_format(type, [&]<class Format>(Format) HWY_ATTR {
      if constexpr (requires { typename Format::Grid; }) {
        cost += round_lanes<Format>(x, feedback, encoded);
        done = true;
      }
    });
    if (!done) return -1;
    std::memcpy(bytes + row * row_bytes, encoded, count * row_bytes);
  }
  return cost;
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(feedback_kernel);

double encode_with_feedback(Type type, const Feedback& feedback, std::span<const float> values,
                            std::span<std::byte> bytes) {
  const size_t columns = feedback.weights.size();
  const bool fits = columns > 0 && columns <= kFeedbackColumns && columns % info(type).block_values == 0 &&
                    values.size() % columns == 0 && bytes.size() == bytes_for(type, values.size());
  const double cost =
      !fits ? -1
            : HWY_DYNAMIC_DISPATCH(feedback_kernel)(type, feedback, values.data(), values.size() / columns,
                                                    reinterpret_cast<uint8_t*>(bytes.data()));
  if (cost < 0) throw std::invalid_argument("encode_with_feedback: the type has no encoder, or sizes disagree");
  return cost;
}

}  // namespace lfm
#endif
