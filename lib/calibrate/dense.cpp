#include "lib/calibrate/dense.h"

#include <algorithm>
#include <cstring>

#include "lib/calibrate/kernels.h"
#include "lib/run/cpu/buffer.h"
#include "lib/run/cpu/matmul.h"
#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// A task's packed left rows, kLeftRows × kDepth, stay in the L2 cache while the right rows pass by.
constexpr int64_t kDepth = 1024, kLeftRows = 192, kRightRows = 128;
/// Rows are copied this many at a time, so that a transposed view is read in whole cache lines.
constexpr int64_t kStrip = 16;

int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

void copy_rows(ConstView from, float* to, int64_t stride) {
  if (from.column_stride == 1) {
    for (int64_t row = 0; row < from.rows; ++row) std::copy_n(&from.at(row, 0), from.columns, to + row * stride);
  } else {
    transpose_floats(from.data, from.column_stride, from.columns, from.rows, to, stride);
  }
}

struct Scratch {
  cpu::Buffer<float> strip, block;
  cpu::Buffer<std::byte> packed;
};

/// Calls `visit(index, values)` for each row, padded with zeros to `padded` values.
template <class Visit>
void for_each_row(ConstView view, int64_t padded, Scratch& scratch, const Visit& visit) {
  float* strip = scratch.strip.reserve(kStrip * padded);
  if (padded != view.columns) std::fill_n(strip, kStrip * padded, 0.0F);
  for (int64_t first = 0; first < view.rows; first += kStrip) {
    const int64_t count = std::min(kStrip, view.rows - first);
    copy_rows(view.row_range(first, count), strip, padded);
    for (int64_t row = 0; row < count; ++row) visit(first + row, strip + row * padded);
  }
}

}  // namespace

Dense::Dense(ConstView from) : Dense(from.rows, from.columns) { copy_rows(from, values.data(), columns); }

void add_product(View out, ConstView left, ConstView right, ProductOptions options, ThreadPool& pool) {
  const bool rounds = options.rounded && cpu::has_bfloat_form();
  const Type type = rounds ? Type::BF16 : Type::F32;
  std::vector<Scratch> scratch(pool.size());
  cpu::Buffer<std::byte> stored;
  const int64_t left_parts = parts(left.rows, kLeftRows);
  for (int64_t start = 0; start < left.columns; start += kDepth) {
    const int64_t depth = std::min(kDepth, left.columns - start),
                  padded = parts(depth, cpu::kRunValues) * cpu::kRunValues;
    // The extra line keeps the rows out of one another's cache sets.
    const auto used_bytes = static_cast<int64_t>(bytes_for(type, padded)), row_bytes = used_bytes + 64;
    std::byte* weights = stored.reserve(right.rows * row_bytes);
    pool.for_each(parts(right.rows, kRightRows), [&](int64_t task, int thread) {
      const int64_t first = task * kRightRows;
      const ConstView rows =
          right.column_range(start, depth).row_range(first, std::min(kRightRows, right.rows - first));
      for_each_row(rows, padded, scratch[thread], [&](int64_t row, const float* values) {
        encode({type}, std::span(values, padded), std::span(weights + (first + row) * row_bytes, used_bytes));
      });
    });

    // The tallest rows of a triangle go first. Few left rows are shared out by cutting the right ones.
    const int64_t cuts = std::min(parts(4 * int64_t{pool.size()}, left_parts), parts(right.rows, kRightRows));
    pool.for_each(left_parts * cuts, [&](int64_t task, int thread) {
      Scratch& own = scratch[thread];
      const int64_t top = (left_parts - 1 - task / cuts) * kLeftRows, count = std::min(kLeftRows, left.rows - top);
      // A few rows are padded with zeros, since the kernels for those take neither BF16 nor several blocks.
      const int64_t tokens = std::max(count, cpu::kStreamedTokens + 1);
      cpu::Packed packed{rounds ? cpu::Form::Bfloat : cpu::Form::Float, tokens, depth, nullptr};
      packed.data = own.packed.reserve(packed.bytes());
      if (tokens > count) std::memset(packed.data, 0, packed.bytes());
      for_each_row(left.column_range(start, depth).row_range(top, count), padded, own,
                   [&](int64_t row, const float* values) { cpu::pack_row(values, row, packed); });
      float* block = own.block.reserve(tokens * kRightRows);
      const int64_t end = options.lower ? std::min(right.rows, top + count) : right.rows;
      for (int64_t first = task % cuts * kRightRows; first < end; first += cuts * kRightRows) {
        const int64_t width = std::min(kRightRows, end - first);
        const std::byte* rows = weights + first * row_bytes;
        cpu::multiply({type, rows, width, row_bytes, rows + cuts * kRightRows * row_bytes}, packed, block);
        for (int64_t row = 0; row < count; ++row) {
          for (int64_t unit = 0; unit < width; unit += cpu::kUnitRows) {
            cpu::add_scaled(block + unit * tokens + row * cpu::kUnitRows, options.factor,
                            std::min(cpu::kUnitRows, width - unit), &out.at(top + row, first + unit));
          }
        }
      }
    });
  }
}

}  // namespace lfm
