#include "lib/calibrate/scales.h"

#include <algorithm>
#include <cmath>

#include "lib/calibrate/kernels.h"
#include "lib/calibrate/weights.h"

namespace lfm {
namespace {

/// A factor is this power of the channel's activation over its weights' size.
constexpr float kPower = 0.33F;
constexpr int64_t kSampledRows = 512;
/// An expert's own activity counts for half once it has seen this many tokens.
constexpr float kTokensOfPrior = 32;

/// Divides by the median, and lifts what is far below it: a dead channel must not be scaled without end.
void normalize(std::span<float> squares, float floor) {
  std::vector<float> used(squares.begin(), squares.end());
  std::erase(used, 0.0F);
  const auto middle = used.begin() + std::ssize(used) / 2;
  std::ranges::nth_element(used, middle);
  const float median = used.empty() ? 1 : *middle;
  for (float& square : squares) square = square / median + floor;
}

}  // namespace

std::optional<Rescaling> choose_factors(const Model& model, const Junction& junction, const Activities& activities,
                                        ThreadPool& pool) {
  std::vector<float> inputs(junction.channels), sizes(junction.channels);
  std::vector<float> tokens(junction.producer == Role::ExpertUp ? model.settings.experts : 1);
  for (const Weight& weight : weights_reading(model, junction.layer, junction.input)) {
    const auto found = activities.find({weight.layer, weight.role});
    if (!junction.feeds(weight) || found == activities.end()) continue;
    const Activity& activity = found->second;
    const int64_t experts = std::ssize(activity.counts), rows = weight.tensor.rows() / experts;
    for (int64_t expert = 0; expert < experts; ++expert) {
      // Each row counts alike, whatever its size, since each has scales of its own.
      const int64_t count = std::min(rows, kSampledRows);
      std::vector<float> squares(activity.columns);
      for (int64_t part = 0; part < 8; ++part) {
        const Dense sample = read_rows(weight.tensor, expert * rows + rows * part / 8, count / 8, pool);
        for (int64_t row = 0; row < sample.rows; ++row) {
          const float total = sum_of_squares(sample.row(row));
          if (total > 1e-30F) add_squares(sample.row(row), 1 / total, squares.data());
        }
      }
      tokens[expert % tokens.size()] += activity.counts[expert];
      for (int64_t column = 0; column < activity.columns; ++column) {
        const int64_t channel = junction.channel_of(model.settings, expert, column);
        inputs[channel] += activity.sums[expert * activity.columns + column];
        sizes[channel] += squares[column];
      }
    }
  }
  if (std::ranges::max(tokens) == 0) return std::nullopt;

  Rescaling rescaling{junction, std::vector<float>(junction.channels)};
  const size_t run = inputs.size() / tokens.size();
  for (size_t part = 0; part < tokens.size(); ++part) {
    normalize(std::span(inputs).subspan(part * run, run), 0.1F);
    normalize(std::span(sizes).subspan(part * run, run), 0.02F);
    const float trust = tokens[part] / (tokens[part] + kTokensOfPrior);
    for (size_t i = part * run; i < (part + 1) * run; ++i)
      rescaling.factors[i] = std::pow(inputs[i] / sizes[i], trust * kPower / 2);
  }
  return rescaling;
}

}  // namespace lfm
