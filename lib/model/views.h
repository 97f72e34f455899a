// Tensors that are another arrangement of stored ones. None of them reads anything until it is read itself.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "formats/tensor.h"

namespace lfm {

/// Rows from `first_row` on, as many as `shape` holds.
Tensor slice_rows(const Tensor& tensor, int64_t first_row, Shape shape);

/// Tensors of one shape, stacked along a new first dimension. Mixed types become float32.
Tensor stack(std::vector<Tensor> parts);

/// Reorders the rows (or, for a vector, the values) of each head between the two rotary layouts.
Tensor pair_rows(const Tensor& tensor, int64_t head_size, bool to_adjacent);

/// Fills `values`, which are whole rows from `first_row` on. Called from several threads at once.
using RowFunction = std::function<void(int64_t first_row, std::span<float> values)>;

/// A float32 tensor with the name and shape of `base`, whose values are those of `base` after `change`.
Tensor transform(const Tensor& base, RowFunction change);

/// A matrix of plain floats with rows and columns exchanged, as float32.
Tensor transposed(const Tensor& matrix);

/// The same values as float32.
Tensor widened(const Tensor& base);

Tensor constant(std::string name, const std::vector<float>& values);

}  // namespace lfm
