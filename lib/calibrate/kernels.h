// The few vector loops that calibration needs beside the runner's.
#pragma once

#include <cstdint>
#include <span>

namespace lfm {

/// to[column][row] = from[row][column]
void transpose_floats(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride);

float sum_of_squares(std::span<const float> values);

/// sums[i] += factor × values[i]²
void add_squares(std::span<const float> values, float factor, float* sums);

/// values[i] *= factors[i] × factor
void multiply_each(std::span<float> values, const float* factors, float factor);

/// The KL divergence of the distribution with the logits `other` from the one with `right`, in nats.
float divergence_of_logits(std::span<const float> right, std::span<const float> other);

}  // namespace lfm
