// Float matrices, multiplied by the runner's kernels: those pick their instructions at run time and share its threads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lib/support/thread_pool.h"

namespace lfm {

/// A rectangle of a matrix that someone else owns.
template <class Value>
struct BasicView {
  Value* data;
  int64_t rows, columns, row_stride, column_stride = 1;

  Value& at(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  BasicView transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  BasicView row_range(int64_t first, int64_t count) const {
    return {data + first * row_stride, count, columns, row_stride, column_stride};
  }
  BasicView column_range(int64_t first, int64_t count) const {
    return transposed().row_range(first, count).transposed();
  }
  operator BasicView<const Value>() const { return {data, rows, columns, row_stride, column_stride}; }
};
using View = BasicView<float>;
using ConstView = BasicView<const float>;

/// Starts as zeros.
struct Dense {
  Dense() = default;
  Dense(int64_t row_count, int64_t column_count) : rows(row_count), columns(column_count), values(rows * columns) {}
  explicit Dense(ConstView from);

  View view() { return {values.data(), rows, columns, columns}; }
  ConstView view() const { return {values.data(), rows, columns, columns}; }
  std::span<float> row(int64_t index) { return std::span(values).subspan(index * columns, columns); }
  std::span<const float> row(int64_t index) const { return std::span(values).subspan(index * columns, columns); }

  int64_t rows = 0, columns = 0;
  std::vector<float> values;
};

struct ProductOptions {
  float factor = 1;
  /// Entries above the diagonal are not needed, and may or may not change.
  bool lower = false;
  /// Both operands may be rounded to BF16, on a CPU where that is faster.
  bool rounded = false;
};

/// out += factor × left × rightᵀ. The rows of `out` are contiguous.
void add_product(View out, ConstView left, ConstView right, ProductOptions options, ThreadPool& pool);

}  // namespace lfm
