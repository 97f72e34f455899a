#include "lib/calibrate/metric.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/calibrate/kernels.h"
#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {
namespace {

constexpr float kDamping = 0.5F, kLeastDamping = 0.05F;

/// Shrinks the correlations, and lifts columns that the text hardly used. False if it used none.
bool damp(Dense& products, int64_t tokens, float plain_share) {
  if (tokens == 0) return false;
  std::vector<float> diagonal(products.rows);
  for (int64_t i = 0; i < products.rows; ++i) diagonal[i] = products.view().at(i, i);
  std::erase(diagonal, 0.0F);
  if (diagonal.empty()) return false;
  const auto median = diagonal.begin() + std::ssize(diagonal) / 2;
  std::ranges::nth_element(diagonal, median);
  // Sampling noise in the correlations grows with the root of columns over tokens.
  const float share =
      std::max(kDamping * std::sqrt(static_cast<float>(products.rows) / static_cast<float>(tokens)), kLeastDamping);
  for (int64_t i = 0; i < products.rows; ++i)
    products.view().at(i, i) += share * products.view().at(i, i) + (share / 3 + plain_share) * *median;
  return true;
}

/// Eliminates from the last column to the first, which leaves the pivots and the inverse of the upper factor.
Feedback feedback_of(ConstView block) {
  const int64_t count = block.rows;
  Feedback feedback{std::vector<float>(count), std::vector<float>(count * count)};
  for (int64_t i = 0; i < count; ++i) feedback.carry[i * count + i] = 1;
  Dense rest(block);
  for (int64_t j = count - 1; j >= 0; --j) {
    const std::span<const float> pivot = rest.row(j);
    feedback.weights[j] = pivot[j];
    for (int64_t i = 0; i < j; ++i) {
      const float share = -pivot[i] / pivot[j];
      cpu::add_scaled(pivot.data(), share, i + 1, rest.row(i).data());
      cpu::add_scaled(&feedback.carry[j * count + j], share, count - j, &feedback.carry[i * count + j]);
    }
  }
  return feedback;
}

Dense root_of(const Feedback& feedback) {
  const int64_t count = std::ssize(feedback.weights);
  Dense root(count, count);
  for (int64_t i = 0; i < count; ++i) {
    const float factor = 1 / std::sqrt(feedback.weights[i]);
    cpu::add_scaled(&feedback.carry[i * count], factor, count, root.row(i).data());
  }
  return root;
}

void clear(View view) {
  for (int64_t row = 0; row < view.rows; ++row) std::fill_n(&view.at(row, 0), view.columns, 0.0F);
}

}  // namespace

Metric::Metric(int64_t columns) {
  for (int64_t first = 0; first < columns; first += kFeedbackColumns) {
    const int64_t count = std::min(kFeedbackColumns, columns - first);
    blocks_.push_back({first, count, {std::vector<float>(count, 1), std::vector<float>(count * count)}});
  }
}

Metric::Metric(Dense products, int64_t columns, int64_t tokens, float plain_share, ThreadPool& pool) : Metric(columns) {
  if (!damp(products, tokens, plain_share)) return;
  carry_ = std::move(products);
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
    const View rows = carry_.view().row_range(block->first, block->count), before = rows.column_range(0, block->first);
    block->feedback = feedback_of(rows.column_range(block->first, block->count));
    block->root = root_of(block->feedback);
    if (block->first == 0) break;
    Dense whitened(block->first, block->count);
    add_product(whitened.view(), before.transposed(), block->root.view(), {}, pool);
    add_product(carry_.view().row_range(0, block->first).column_range(0, block->first), whitened.view(),
                whitened.view(), {.factor = -1, .lower = true}, pool);
    clear(before);
    add_product(before, block->root.view().transposed(), whitened.view(), {}, pool);
  }
}

void Metric::solve(Dense& pull, ThreadPool& pool) const {
  const View all = pull.view();
  for (auto block = blocks_.rbegin() + 1; block != blocks_.rend(); ++block) {
    const int64_t end = block->first + block->count, later = all.columns - end;
    add_product(all.column_range(block->first, block->count), all.column_range(end, later),
                carry_.view().row_range(end, later).column_range(block->first, block->count).transposed(),
                {.factor = -1, .rounded = true}, pool);
  }
  for (const Block& block : blocks_) {
    const View own = all.column_range(block.first, block.count);
    Dense whitened(own.rows, own.columns);
    add_product(whitened.view(), own, block.root.view(), {}, pool);
    clear(own);
    add_product(own, whitened.view(), block.root.view().transposed(), {}, pool);
  }
}

double Metric::fit(const Dense& weights, Pull pull, Type type, std::span<std::byte> bytes, ThreadPool& pool) const {
  constexpr int64_t kRowsPerTask = 16;
  Dense changes = std::move(pull.misses);
  if (changes.rows == 0 || carry_.rows == 0) {
    changes = Dense(weights.rows, weights.columns);
  } else {
    solve(changes, pool);
    for (int64_t row = 0; row < weights.rows; ++row) {
      const float most = pull.most * std::sqrt(sum_of_squares(weights.row(row))),
                  size = std::sqrt(sum_of_squares(changes.row(row)));
      if (size > most)
        cpu::add_scaled(changes.row(row).data(), most / size - 1, changes.columns, changes.row(row).data());
    }
  }
  // Each block's place holds what is to be added to it until it is rounded, and its errors afterwards.
  const View errors = changes.view();
  const uint64_t row_bytes = bytes_for(type, weights.columns);
  std::vector<double> costs((weights.rows + kRowsPerTask - 1) / kRowsPerTask);
  for (const Block& block : blocks_) {
    const View own = errors.column_range(block.first, block.count);
    if (carry_.rows > 0) {
      add_product(own, errors.column_range(0, block.first),
                  carry_.view().row_range(block.first, block.count).column_range(0, block.first), {.rounded = true},
                  pool);
    }
    pool.for_each(std::ssize(costs), [&](int64_t task, int /*thread*/) {
      const int64_t top = task * kRowsPerTask, count = std::min(kRowsPerTask, weights.rows - top);
      const uint64_t piece = bytes_for(type, block.count);
      Dense values(own.row_range(top, count));
      for (int64_t row = 0; row < count; ++row)
        cpu::add_scaled(&weights.view().at(top + row, block.first), 1, block.count, values.row(row).data());
      std::vector<std::byte> encoded(count * piece);
      costs[task] += encode_with_feedback(type, block.feedback, values.values, encoded);
      decode(type, encoded, values.values);
      for (int64_t row = 0; row < count; ++row) {
        std::copy_n(&encoded[row * piece], piece, &bytes[(top + row) * row_bytes + bytes_for(type, block.first)]);
        std::copy_n(&weights.view().at(top + row, block.first), block.count, &own.at(top + row, 0));
        cpu::add_scaled(values.row(row).data(), -1, block.count, &own.at(top + row, 0));
      }
    });
  }
  return std::accumulate(costs.begin(), costs.end(), 0.0);
}

}  // namespace lfm
