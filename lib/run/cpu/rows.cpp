#include "lib/run/cpu/rows.h"

#include <numeric>

#include "lib/run/cpu/matmul.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/run/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "quant/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// e^x to about two units in the last place. It saturates at e^-87 and e^87, so it is never subnormal or infinite.
/// Highway's `Exp` spends half as long again on those ends.
template <class D>
HWY_INLINE hn::Vec<D> bounded_exp(D d, hn::Vec<D> x) {
  // These keep a NaN.
  x = hn::IfThenElse(hn::Gt(x, hn::Set(d, 87.0F)), hn::Set(d, 87.0F), x);
  x = hn::IfThenElse(hn::Lt(x, hn::Set(d, -87.0F)), hn::Set(d, -87.0F), x);
  const auto magic = hn::Set(d, 0x1.8p23F + 127), shifted = hn::MulAdd(x, hn::Set(d, 1.44269504F), magic);
  const auto twos = hn::Sub(shifted, magic);
  const auto rest = hn::MulAdd(twos, hn::Set(d, 2.12194440e-4F), hn::MulAdd(twos, hn::Set(d, -0.693359375F), x));
  auto series = hn::Set(d, 1.0F / 720);
  constexpr float kTerms[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  repeat<std::size(kTerms)>([&](size_t i) LFM_LAMBDA { series = hn::MulAdd(series, rest, hn::Set(d, kTerms[i])); });
  return hn::Mul(series, hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), shifted))));
}

/// value * sigmoid(gate)
template <class D>
HWY_INLINE hn::Vec<D> gated(D d, hn::Vec<D> value, hn::Vec<D> gate) {
  return hn::Div(value, hn::Add(hn::Set(d, 1), bounded_exp(d, hn::Neg(gate))));
}

void rms_norm_kernel(const float* x, const float* gain, float epsilon, int64_t count, float* out) {
  VF squares = hn::Zero(df);
  size_t i = 0;
  for (; i + kLanes <= static_cast<size_t>(count); i += kLanes)
    squares = hn::MulAdd(hn::LoadU(df, x + i), hn::LoadU(df, x + i), squares);
  float sum = sum_of(squares);
  for (; i < static_cast<size_t>(count); ++i) sum += x[i] * x[i];
  const float scale = 1 / std::sqrt(sum / count + epsilon);
  for_lanes(count, [&](auto d, size_t at) LFM_LAMBDA {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(d, x + at), hn::Set(d, scale)), hn::LoadU(d, gain + at)), d, out + at);
  });
}

void layer_norm_kernel(const float* x, const float* gain, const float* bias, float epsilon, int64_t count, float* out) {
  const size_t whole = count / kLanes * kLanes;
  VF sums = hn::Zero(df);
  for (size_t i = 0; i < whole; i += kLanes) sums = hn::Add(sums, hn::LoadU(df, x + i));
  const float mean = std::accumulate(x + whole, x + count, sum_of(sums)) / count;
  for_lanes(count, [&](auto d, size_t i)
                       LFM_LAMBDA { hn::StoreU(hn::Sub(hn::LoadU(d, x + i), hn::Set(d, mean)), d, out + i); });
  rms_norm_kernel(out, gain, epsilon, count, out);
  for_lanes(count, [&](auto d, size_t i)
                       LFM_LAMBDA { hn::StoreU(hn::Add(hn::LoadU(d, out + i), hn::LoadU(d, bias + i)), d, out + i); });
}

void tanh_gelu_kernel(const float* x, int64_t count, float* out) {
  constexpr float kSlope = -1.59576912F;  // (1 + tanh(u)) / 2 is the sigmoid of 2u, and this is -2 sqrt(2 / pi).
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    const auto value = hn::LoadU(d, x + i);
    const auto power =
        hn::Mul(value, hn::MulAdd(hn::Mul(value, value), hn::Set(d, 0.044715F * kSlope), hn::Set(d, kSlope)));
    // The bound keeps the result's products from being subnormal.
    hn::StoreU(hn::Div(value, hn::Add(hn::Set(d, 1), bounded_exp(d, hn::Min(power, hn::Set(d, 40.0F))))), d, out + i);
  });
}

bool fits_bfloat_kernel(const float* x, int64_t count) {
  VU all = hn::Zero(du);
  int64_t i = 0;
  for (; i + static_cast<int64_t>(kLanes) <= count; i += kLanes)
    all = hn::Or(all, hn::BitCast(du, hn::LoadU(df, x + i)));
  for (; i < count; ++i) all = hn::Or(all, hn::BitCast(du, hn::Set(df, x[i])));
  return hn::AllTrue(du, hn::Eq(hn::ShiftLeft<16>(all), hn::Zero(du)));
}

void add_scaled_kernel(const float* x, float factor, int64_t count, float* sum) {
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    hn::StoreU(hn::MulAdd(hn::LoadU(d, x + i), hn::Set(d, factor), hn::LoadU(d, sum + i)), d, sum + i);
  });
}

void rotate_kernel(const float* head, bool adjacent, const float* cosines, const float* sines, int64_t pairs,
                   float* out) {
  for_lanes(pairs, [&](auto d, size_t i) LFM_LAMBDA {
    auto a = hn::LoadU(d, head + i), b = hn::LoadU(d, head + pairs + i);
    if (adjacent) hn::LoadInterleaved2(d, head + 2 * i, a, b);
    const auto cosine = hn::LoadU(d, cosines + i), sine = hn::LoadU(d, sines + i);
    hn::StoreU(hn::NegMulAdd(b, sine, hn::Mul(a, cosine)), d, out + i);
    hn::StoreU(hn::MulAdd(a, sine, hn::Mul(b, cosine)), d, out + pairs + i);
  });
}

void finish_kernel(const cpu::Epilogue& given) {
  const cpu::Epilogue e = given;
  for (int64_t token = 0; token < e.tokens; ++token) {
    float* out = e.out + token * e.stride;
    // Rows lie too far apart for the hardware to see the pattern.
    __builtin_prefetch(out + 12 * e.stride, 1);
    __builtin_prefetch(out + 12 * e.stride + 16, 1);
    for_lanes(e.width, [&](auto d, size_t i) LFM_LAMBDA {
      auto value = hn::LoadU(d, e.block + token * cpu::kUnitRows + i);
      if (e.gates != nullptr) {
        const auto gate = hn::LoadU(d, e.gates + token * cpu::kUnitRows + i);
        value = gated(d, hn::Mul(value, gate), gate);
      }
      if (e.bias != nullptr) value = hn::Add(value, hn::LoadU(d, e.bias + i));
      hn::StoreU(e.add ? hn::Add(value, hn::LoadU(d, out + i)) : value, d, out + i);
    });
  }
}

void apply_gates_kernel(const float* gates, bool silu, int64_t count, float* values) {
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    const auto gate = hn::LoadU(d, gates + i), value = hn::LoadU(d, values + i);
    hn::StoreU(gated(d, silu ? hn::Mul(value, gate) : value, gate), d, values + i);
  });
}

void apply_outer_gates_kernel(const float* by_head, int64_t heads, const float* within_head, int64_t size,
                              float* values) {
  for (int64_t head = 0; head < heads; ++head, values += size) {
    const float factor = by_head[head] / (1 + std::exp(-by_head[head]));
    for_lanes(size, [&](auto d, size_t i) LFM_LAMBDA {
      const auto gate = hn::Mul(hn::LoadU(d, within_head + i), hn::Set(d, factor));
      hn::StoreU(gated(d, hn::Mul(hn::LoadU(d, values + i), gate), gate), d, values + i);
    });
  }
}

void multiply_values_kernel(const float* a, const float* b, int64_t count, float* out) {
  for_lanes(count, [&](auto d, size_t i)
                       LFM_LAMBDA { hn::StoreU(hn::Mul(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, out + i); });
}

void square_positives_kernel(int64_t count, float* values) {
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    const auto value = hn::LoadU(d, values + i);
    hn::StoreU(hn::IfThenZeroElse(hn::Lt(value, hn::Zero(d)), hn::Mul(value, value)), d, values + i);  // Keeps a NaN.
  });
}

void apply_cap_kernel(float cap, int64_t count, float* values) {
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    const auto value = hn::LoadU(d, values + i);
    const auto capped = hn::Sub(gated(d, hn::Set(d, 2 * cap), hn::Mul(value, hn::Set(d, 2 / cap))), hn::Set(d, cap));
    hn::StoreU(hn::MulAdd(value, hn::Zero(d), capped), d, values + i);
  });
}

/// Sums the taps' products with the history, which holds this token already, and stores `finish(tag, sum, index)`.
template <class Finish>
HWY_INLINE void apply_taps(const cpu::ConvToken& c, const Finish& finish) {
  const int64_t oldest = HWY_MIN(c.tap_count - 1, c.position);
  for (int64_t lag = oldest; lag >= 0; --lag) {
    const float* taps = c.taps + (c.tap_count - 1 - lag) * c.channels;
    const float* inputs = c.history + (c.position - lag) % c.depth * c.channels;
    for_lanes(c.count, [&](auto d, size_t i) LFM_LAMBDA {
      const auto sum = hn::MulAdd(hn::LoadU(d, taps + i), hn::LoadU(d, inputs + i),
                                  lag == oldest ? hn::Zero(d) : hn::LoadU(d, c.out + i));
      hn::StoreU(lag == 0 ? finish(d, sum, i) : sum, d, c.out + i);
    });
  }
}

void convolve_kernel(const cpu::ConvToken& given) {
  const cpu::ConvToken c = given;
  float* current = c.history + c.position % c.depth * c.channels;
  for_lanes(c.count, [&](auto d, size_t i) LFM_LAMBDA {
    hn::StoreU(hn::Mul(hn::LoadU(d, c.projected + i), hn::LoadU(d, c.projected + 2 * c.channels + i)), d, current + i);
  });
  apply_taps(c, [&](auto d, auto sum, size_t i)
                    LFM_LAMBDA { return hn::Mul(sum, hn::LoadU(d, c.projected + c.channels + i)); });
}

void filter_kernel(const cpu::ConvToken& given, const float* bias) {
  const cpu::ConvToken c = given;
  std::memcpy(c.history + c.position % c.depth * c.channels, c.projected, c.count * sizeof(float));
  apply_taps(c, [&](auto d, auto sum, size_t i) LFM_LAMBDA {
    if (bias != nullptr) sum = hn::Add(sum, hn::LoadU(d, bias + i));
    return gated(d, sum, sum);
  });
}

int64_t first_above_kernel(const float* values, int64_t count, float floor) {
  constexpr int64_t kStep = 4 * kLanes;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    const auto above = [&](size_t part)
                           LFM_LAMBDA { return hn::Gt(hn::LoadU(df, values + i + part * kLanes), hn::Set(df, floor)); };
    if (!hn::AllFalse(df, hn::Or(hn::Or(above(0), above(1)), hn::Or(above(2), above(3))))) break;
  }
  while (i < count && !(values[i] > floor)) ++i;
  return i;
}

float exponentiate_kernel(float* values, int64_t count) {
  const size_t whole = count / kLanes * kLanes, rest = count - whole;
  HWY_ALIGN float tail[kLanes];
  hn::Store(hn::Set(df, -HUGE_VALF), df, tail);
  std::memcpy(tail, values + whole, rest * sizeof(float));
  VF largest = hn::Load(df, tail);
  for (size_t i = 0; i < whole; i += kLanes) largest = hn::Max(largest, hn::LoadU(df, values + i));
  largest = hn::MaxOfLanes(df, largest);
  VF sum = hn::Zero(df);
  const auto replace = [&](float* at) LFM_LAMBDA {
    // A weight this small is dropped, because its products would be subnormal, which some CPUs handle slowly.
    const VF below = hn::Sub(hn::LoadU(df, at), largest);
    const VF power = hn::IfThenZeroElse(hn::Lt(below, hn::Set(df, -60.0F)), bounded_exp(df, below));
    hn::StoreU(power, df, at);
    sum = hn::Add(sum, power);
  };
  for (size_t i = 0; i < whole; i += kLanes) replace(values + i);
  replace(tail);
  std::memcpy(values + whole, tail, rest * sizeof(float));
  return sum_of(sum);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(rms_norm_kernel);
HWY_EXPORT(layer_norm_kernel);
HWY_EXPORT(tanh_gelu_kernel);
HWY_EXPORT(fits_bfloat_kernel);
HWY_EXPORT(add_scaled_kernel);
HWY_EXPORT(rotate_kernel);
HWY_EXPORT(finish_kernel);
HWY_EXPORT(apply_gates_kernel);
HWY_EXPORT(apply_outer_gates_kernel);
HWY_EXPORT(multiply_values_kernel);
HWY_EXPORT(square_positives_kernel);
HWY_EXPORT(apply_cap_kernel);
HWY_EXPORT(convolve_kernel);
HWY_EXPORT(filter_kernel);
HWY_EXPORT(first_above_kernel);
HWY_EXPORT(exponentiate_kernel);

int64_t cpu::first_above(const float* values, int64_t count, float floor) {
  return HWY_DYNAMIC_DISPATCH(first_above_kernel)(values, count, floor);
}

void cpu::rms_norm(const float* x, const float* gain, float epsilon, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(rms_norm_kernel)(x, gain, epsilon, count, out);
}

void cpu::layer_norm(const float* x, const float* gain, const float* bias, float epsilon, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(layer_norm_kernel)(x, gain, bias, epsilon, count, out);
}

void cpu::tanh_gelu(const float* x, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(tanh_gelu_kernel)(x, count, out);
}

bool cpu::fits_bfloat(const float* x, int64_t count) { return HWY_DYNAMIC_DISPATCH(fits_bfloat_kernel)(x, count); }

void cpu::add_scaled(const float* x, float factor, int64_t count, float* sum) {
  HWY_DYNAMIC_DISPATCH(add_scaled_kernel)(x, factor, count, sum);
}

void cpu::rotate(const float* head, bool adjacent, const float* cosines, const float* sines, int64_t pairs,
                 float* out) {
  HWY_DYNAMIC_DISPATCH(rotate_kernel)(head, adjacent, cosines, sines, pairs, out);
}

void cpu::finish_block(const Epilogue& epilogue) { HWY_DYNAMIC_DISPATCH(finish_kernel)(epilogue); }

void cpu::convolve(const ConvToken& token) { HWY_DYNAMIC_DISPATCH(convolve_kernel)(token); }

void cpu::filter(const ConvToken& token, const float* bias) { HWY_DYNAMIC_DISPATCH(filter_kernel)(token, bias); }

void cpu::apply_gates(const float* gates, bool silu, int64_t count, float* values) {
  HWY_DYNAMIC_DISPATCH(apply_gates_kernel)(gates, silu, count, values);
}

void cpu::apply_outer_gates(const float* by_head, int64_t heads, const float* within_head, int64_t size,
                            float* values) {
  HWY_DYNAMIC_DISPATCH(apply_outer_gates_kernel)(by_head, heads, within_head, size, values);
}

void cpu::multiply_values(const float* a, const float* b, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(multiply_values_kernel)(a, b, count, out);
}

void cpu::square_positives(int64_t count, float* values) {
  HWY_DYNAMIC_DISPATCH(square_positives_kernel)(count, values);
}

void cpu::apply_cap(float cap, int64_t count, float* values) {
  HWY_DYNAMIC_DISPATCH(apply_cap_kernel)(cap, count, values);
}

float cpu::exponentiate(float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(exponentiate_kernel)(values, count);
}

}  // namespace lfm
#endif
