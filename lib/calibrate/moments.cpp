#include "lib/calibrate/moments.h"

#include <algorithm>
#include <cmath>

#include "lib/calibrate/kernels.h"
#include "lib/run/cpu/rows.h"

namespace lfm {
namespace {

constexpr int64_t kWaitingRows = 1024;
/// What a token may count for, as a multiple of the geometric mean.
constexpr double kMostEnergy = 4;

void append(Dense& waiting, std::span<const float> rows, std::span<const float> weights) {
  const int64_t first = waiting.rows, columns = std::ssize(rows) / std::ssize(weights);
  waiting.columns = columns;
  waiting.rows += std::ssize(weights);
  waiting.values.resize(waiting.rows * columns);
  for (int64_t row = 0; row < std::ssize(weights); ++row)
    cpu::add_scaled(&rows[row * columns], std::sqrt(weights[row]), columns, waiting.row(first + row).data());
}

}  // namespace

std::vector<float> TokenWeigher::weigh(std::span<const float> rows, int64_t columns) {
  std::vector<float> weights(rows.size() / columns);
  for (size_t row = 0; row < weights.size(); ++row) {
    weights[row] = sum_of_squares(rows.subspan(row * columns, columns));
    if (weights[row] == 0) continue;
    log_sum_ += std::log(weights[row]);
    ++count_;
  }
  const auto most = static_cast<float>(kMostEnergy * std::exp(log_sum_ / std::max(count_, 1.0)));
  for (float& weight : weights) weight = weight > most ? most / weight : 1;
  return weights;
}

void Moments::add(std::span<const float> rows, int64_t columns, std::span<const float> misses, ThreadPool& pool) {
  const std::vector<float> weights = weigher_.weigh(rows, columns);
  append(rows_, rows, weights);
  if (!misses.empty()) {
    // A huge miss, such as that of a token that went to another expert, is nothing that a matrix could mend.
    std::vector<float> trusted = miss_weigher_.weigh(misses, std::ssize(misses) / std::ssize(weights));
    for (size_t i = 0; i < weights.size(); ++i) trusted[i] *= trusted[i] * weights[i];
    append(misses_, misses, trusted);
  }
  if (rows_.rows >= kWaitingRows) flush(pool);
}

void Moments::flush(ThreadPool& pool) {
  if (rows_.rows == 0) return;
  if (sums_.tokens == 0) sums_ = {0, {rows_.columns, rows_.columns}, {misses_.columns, rows_.columns}};
  sums_.tokens += rows_.rows;
  const ConstView inputs = rows_.view().transposed();
  add_product(sums_.products.view(), inputs, inputs, {.lower = true, .rounded = true}, pool);
  if (misses_.rows > 0) add_product(sums_.misses.view(), misses_.view().transposed(), inputs, {.rounded = true}, pool);
  for (Dense* waiting : {&rows_, &misses_}) {
    waiting->rows = 0;
    waiting->values.clear();
  }
}

Moments::Sums Moments::finish(ThreadPool& pool) && {
  flush(pool);
  rows_ = misses_ = {};
  return std::move(sums_);
}

}  // namespace lfm
