// Tensors that are another arrangement of stored ones. None of them reads anything until it is read itself.
#pragma once

#include <functional>
#include <optional>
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

/// A run of equal heads, in groups, that goes to the end of an axis.
struct HeadRun {
  int64_t groups, members, size;
};

/// Moves member j of group g to place j * groups + g, along the first dimension or else within each row. Whole blocks
/// move as they are; where that would cut one, the result is float32.
Tensor transpose_heads(const Tensor& tensor, HeadRun run, bool within_rows);

/// Each is undone by its neighbour.
enum class ValueMap : uint8_t { PlusOne, MinusOne, NegativeExp, LogOfNegative };
constexpr ValueMap inverse(ValueMap map) { return static_cast<ValueMap>(static_cast<int>(map) ^ 1); }

/// A float32 view. Undoing such a view gives back the tensor beneath it, in its own type and without rounding.
Tensor map_values(const Tensor& tensor, ValueMap map);
/// Nothing unless the tensor is such a view.
std::optional<ValueMap> map_of(const Tensor& tensor);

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
