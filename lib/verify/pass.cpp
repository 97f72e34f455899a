#include "lib/verify/pass.h"

#include <algorithm>
#include <cmath>

#include "lib/run/states.h"
#include "lib/support/batches.h"

namespace lfm {
namespace {

constexpr int64_t kSampledRows = 64;

/// Rows from all over a window, but for its first, whose values are huge and unlike the others'.
std::vector<float> sample(std::span<const float> state, int64_t width) {
  const int64_t rows = std::ssize(state) / width;
  std::vector<float> sampled;
  for (int64_t row = 1; row < rows; row += (rows + kSampledRows - 1) / kSampledRows)
    sampled.insert(sampled.end(), state.begin() + row * width, state.begin() + (row + 1) * width);
  return sampled;
}

}  // namespace

std::vector<TokenId> Corpus::targets() const {
  std::vector<TokenId> next;
  for (const std::vector<TokenId>& window : windows)
    next.insert(next.end(), window.begin() + std::min(skip + 1, std::ssize(window)), window.end());
  return next;
}

Pass::Pass(const Model& model, const Corpus& corpus, Compute compute, std::string_view stage,
           const Progress& progress) {
  const int64_t width = model.settings.hidden;
  States states = embed_windows(model, corpus.windows, compute.pool);
  samples_.push_back(sample(states.front(), width));
  for (int layer = 0; layer < model.settings.layer_count; ++layer) {
    const Program program = lower(model, {layer, layer + 1, false, false});
    const std::unique_ptr<Backend> backend = make_backend(program, Precision::Standard, compute);
    for (std::vector<float>& state : states) {
      in_even_batches(std::ssize(state) / width, backend->batch_tokens(), [&](int64_t first, int64_t count) {
        if (progress) progress(stage, layer, model.settings.layer_count);
        backend->run_steps(0, program.steps.size(), first, std::span(state).subspan(first * width, count * width));
      });
    }
    samples_.push_back(sample(states.front(), width));
  }
  for (std::vector<float>& state : states) {
    if (std::ssize(state) > corpus.skip * width)
      hidden_.insert(hidden_.end(), state.begin() + corpus.skip * width, state.end() - width);
    state = {};
  }
  head_ = std::make_unique<const Program>(lower(model, {.end_layer = 0, .embedding = false}));
  backend_ = make_backend(*head_, Precision::Standard, compute);
}

std::vector<float> Pass::logits(int64_t first, int64_t count) const {
  const int64_t width = head_->settings.hidden;
  std::vector<float> rows(count * vocabulary());
  backend_->compute_logits(std::span(hidden_).subspan(first * width, count * width), rows);
  return rows;
}

std::vector<double> Pass::drift_from(const Pass& source) const {
  const size_t width = head_->settings.hidden;
  std::vector<double> drift;
  if (head_->settings.hidden != source.head_->settings.hidden) return drift;
  for (size_t layer = 0; layer < std::min(samples_.size(), source.samples_.size()); ++layer) {
    const std::span<const float> right = source.samples_[layer], found = samples_[layer];
    double sum = 0;
    for (size_t at = 0; at < right.size(); at += width)
      sum += relative_distance(right.subspan(at, width), found.subspan(at, width));
    drift.push_back(sum * width / right.size());
  }
  return drift;
}

double relative_distance(std::span<const float> right, std::span<const float> found) {
  double error = 0, energy = 0;
  for (size_t i = 0; i < right.size(); ++i) {
    error += std::pow(double{found[i]} - right[i], 2);
    energy += std::pow(double{right[i]}, 2);
  }
  return error == 0 ? 0 : std::isfinite(error) ? std::sqrt(error / energy) : HUGE_VAL;
}

}  // namespace lfm
