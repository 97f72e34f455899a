#include "lib/calibrate/kernels.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "lib/run/cpu/rows.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/calibrate/kernels.cpp"
#include <hwy/foreach_target.h>

#include "quant/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

void transpose_kernel(const float* from, size_t from_stride, size_t rows, size_t columns, float* to, size_t to_stride) {
  for (size_t top = 0; top < rows; top += kLanes) {
    for (size_t left = 0; left < columns; left += kLanes) {
      const float* source = from + top * from_stride + left;
      float* target = to + left * to_stride + top;
      if (top + kLanes <= rows && left + kLanes <= columns) {
        VF square[kLanes];
        repeat<kLanes>([&](size_t i) LFM_LAMBDA { square[i] = hn::LoadU(df, source + i * from_stride); });
        transpose(df, square);
        repeat<kLanes>([&](size_t i) LFM_LAMBDA { hn::StoreU(square[i], df, target + i * to_stride); });
        continue;
      }
      for (size_t row = 0; row < HWY_MIN(kLanes, rows - top); ++row) {
        for (size_t column = 0; column < HWY_MIN(kLanes, columns - left); ++column)
          target[column * to_stride + row] = source[row * from_stride + column];
      }
    }
  }
}

float dot_kernel(const float* a, const float* b, size_t count) {
  VF lanes = hn::Zero(df);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes = hn::MulAdd(hn::LoadU(df, a + i), hn::LoadU(df, b + i), lanes);
  float sum = hn::GetLane(hn::SumOfLanes(df, lanes));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

void multiply_each_kernel(float* values, size_t count, const float* factors, float factor) {
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(d, values + i), hn::LoadU(d, factors + i)), hn::Set(d, factor)), d,
               values + i);
  });
}

void squares_kernel(const float* values, size_t count, float factor, float* sums) {
  for_lanes(count, [&](auto d, size_t i) LFM_LAMBDA {
    const auto value = hn::LoadU(d, values + i);
    hn::StoreU(hn::MulAdd(hn::Mul(value, hn::Set(d, factor)), value, hn::LoadU(d, sums + i)), d, sums + i);
  });
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(transpose_kernel);
HWY_EXPORT(dot_kernel);
HWY_EXPORT(multiply_each_kernel);
HWY_EXPORT(squares_kernel);

void transpose_floats(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(transpose_kernel)(from, from_stride, rows, columns, to, to_stride);
}

float sum_of_squares(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(dot_kernel)(values.data(), values.data(), values.size());
}

void multiply_each(std::span<float> values, const float* factors, float factor) {
  HWY_DYNAMIC_DISPATCH(multiply_each_kernel)(values.data(), values.size(), factors, factor);
}

void add_squares(std::span<const float> values, float factor, float* sums) {
  HWY_DYNAMIC_DISPATCH(squares_kernel)(values.data(), values.size(), factor, sums);
}

float divergence_of_logits(std::span<const float> right, std::span<const float> other) {
  const int64_t count = std::ssize(right);
  std::vector<float> shares(right.begin(), right.end()), other_shares(other.begin(), other.end());
  const double total = cpu::exponentiate(shares.data(), count),
               other_total = cpu::exponentiate(other_shares.data(), count);
  const double shift = std::ranges::max(right) - std::ranges::max(other);  // Each total is relative to its largest.
  std::ranges::copy(right, other_shares.begin());
  cpu::add_scaled(other.data(), -1, count, other_shares.data());
  const double mean = HWY_DYNAMIC_DISPATCH(dot_kernel)(shares.data(), other_shares.data(), count) / total;
  return static_cast<float>(mean - shift + std::log(other_total / total));
}

}  // namespace lfm
#endif
