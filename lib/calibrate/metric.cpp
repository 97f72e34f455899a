#include "lib/calibrate/metric.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/calibrate/knob.h"
#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// Shrinks the correlations, and lifts columns that the text hardly used. False if it used none.
bool damp(Dense& products, int64_t tokens, float plain_share) {
  if (tokens == 0) return false;
  std::vector<float> diagonal(products.rows);
  for (int64_t i = 0; i < products.rows; ++i) diagonal[i] = products.view().at(i, i);
  std::erase(diagonal, 0.0F);
  if (diagonal.empty()) return false;
  const auto median = diagonal.begin() + std::ssize(diagonal) / 2;
  std::ranges::nth_element(diagonal, median);
  const float share = std::max(KNOB("DAMP", 0.4) * std::sqrt(static_cast<float>(products.rows) / static_cast<float>(tokens)), 0.05F);
  for (int64_t i = 0; i < products.rows; ++i) products.view().at(i, i) += share * (KNOB("DIAG", 1) * products.view().at(i, i) + KNOB("MED", 0.33) * *median) + plain_share * *median;
  return true;
}

/// The strongest columns go first, while most others can still make up for them.
std::vector<int32_t> order_of(ConstView block) {
  std::vector<int32_t> order(block.rows);
  std::iota(order.begin(), order.end(), 0);
  if (KNOB("ORDER", 1) == 0) return order;
  const auto strength = [&](int32_t column, int32_t run) {
    float sum = 0;
    for (int32_t i = column / run * run; i < (column / run + 1) * run; ++i) sum += block.at(i, i);
    return std::pair(sum, column / run);
  };
  std::vector<std::array<std::pair<float, int32_t>, 3>> keys;
  for (const int32_t column : order) keys.push_back({strength(column, 32), strength(column, 16), strength(column, 1)});
  std::ranges::sort(order, std::greater(), [&](int32_t column) { return keys[column]; });
  return order;
}

/// Eliminates from the last column to the first, which leaves the pivots and the inverse of the upper factor.
Feedback feedback_of(ConstView block) {
  const int64_t count = block.rows;
  Feedback feedback{order_of(block), std::vector<float>(count), std::vector<float>(count * count)};
  Dense rest(count, count);
  for (int64_t i = 0; i < count; ++i) {
    feedback.carry[i * count + i] = 1;
    for (int64_t j = 0; j <= i; ++j) {
      const auto [low, high] = std::minmax(feedback.order[i], feedback.order[j]);
      rest.row(i)[j] = block.at(high, low);
    }
  }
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
  const int64_t count = std::ssize(feedback.order);
  Dense root(count, count);
  for (int64_t i = 0; i < count; ++i) {
    const float factor = 1 / std::sqrt(feedback.weights[i]);
    for (int64_t j = i; j < count; ++j) root.row(i)[feedback.order[j]] = feedback.carry[i * count + j] * factor;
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
    Feedback feedback{std::vector<int32_t>(count), std::vector<float>(count, 1), std::vector<float>(count * count)};
    std::iota(feedback.order.begin(), feedback.order.end(), 0);
    blocks_.push_back({first, count, std::move(feedback)});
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
    add_product(carry_.view().row_range(0, block->first).column_range(0, block->first), whitened.view(), whitened.view(),
                {.factor = -1, .lower = true}, pool);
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

double Metric::fit(const Dense& weights, Dense pull, Type type, std::span<std::byte> bytes, ThreadPool& pool) const {
  constexpr int64_t kRowsPerTask = 16;
  if (pull.rows == 0 || carry_.rows == 0) {
    pull = Dense(weights.rows, weights.columns);
  } else {
    solve(pull, pool);
  }
  // Each block's place holds what is to be added to it until it is rounded, and its errors afterwards.
  const View errors = pull.view();
  const uint64_t row_bytes = bytes_for(type, weights.columns);
  std::vector<double> costs((weights.rows + kRowsPerTask - 1) / kRowsPerTask);
  for (const Block& block : blocks_) {
    const View own = errors.column_range(block.first, block.count);
    if (carry_.rows > 0) {
      add_product(own, errors.column_range(0, block.first),
                  carry_.view().row_range(block.first, block.count).column_range(0, block.first), {.rounded = true}, pool);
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
