#include "lib/calibrate/layer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {

LayerRunner::LayerRunner(const Model& model, int layer, Compute compute)
    : program_(std::make_unique<Program>(lower(model, {std::max(layer, 0), layer + 1, false, layer == kNoLayer}))),
      backend_(make_backend(*program_, Precision::Fast, compute)) {}

void LayerRunner::run(size_t step, std::vector<float>& state, const Observer& observer) const {
  std::set<std::pair<Input, int32_t>> seen;
  const InputObserver each_once = [&](const Matrix& matrix, std::span<const float> rows) {
    const int32_t expert = is_expert(matrix.role) ? matrix.expert : kShared;
    if (is_quantizable(matrix.role) && seen.emplace(input_of(matrix.role), expert).second)
      observer(input_of(matrix.role), expert, rows, matrix.columns);
  };
  backend_->observe_inputs(observer ? each_once : nullptr);
  backend_->run_steps(step, step + 1, 0, state);
  backend_->observe_inputs(nullptr);
  if (!std::isfinite(max_magnitude(state))) {
    throw Error(program_->where,
                fmt::format("layer {} computes values that are not finite", program_->steps[step].layer),
                "Look for damaged weights with `lfmtool check --values`");
  }
}

std::vector<float> LayerRunner::normed(size_t step, std::span<const float> state) const {
  const Settings& settings = program_->settings;
  const Vector& gain = program_->steps.empty() ? program_->final_norm : program_->steps[step].norm;
  std::vector<float> rows(state.size());
  for (size_t at = 0; at < rows.size(); at += settings.hidden)
    cpu::rms_norm(&state[at], gain.data(), settings.norm_epsilon, settings.hidden, &rows[at]);
  return rows;
}

std::vector<float> LayerRunner::logits(std::span<const float> state) const {
  std::vector<float> rows(state.size() / program_->settings.hidden * program_->settings.vocabulary);
  backend_->compute_logits(state, rows);
  return rows;
}

bool LayerRunner::adds_product(size_t step) const {
  return !std::holds_alternative<RoutedStep>(program_->steps[step].operation) &&
         program_->steps[step].post_norm.empty();
}

}  // namespace lfm
