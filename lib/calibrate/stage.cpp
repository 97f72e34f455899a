#include "lib/calibrate/stage.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {

States embed(const Model& model, const Windows& windows, Compute compute) {
  const Program program = lower(model, {.end_layer = 0, .head = false});
  const std::unique_ptr<Backend> backend = make_cpu_backend(program, Precision::Fast, compute.pool);
  States states;
  for (const std::vector<TokenId>& window : windows)
    backend->embed(window, states.emplace_back(window.size() * model.settings.hidden));
  return states;
}

Stage::Stage(const Model& model, int layer, Compute compute)
    : program_(std::make_unique<Program>(lower(model, {std::max(layer, 0), layer + 1, false, layer == kNoLayer}))),
      backend_(make_backend(*program_, Precision::Fast, compute)) {}

void Stage::run(size_t step, std::vector<float>& state, const Observer& observer) const {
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

std::vector<float> Stage::normed(size_t step, std::span<const float> state) const {
  const Settings& settings = program_->settings;
  const Vector& gain = program_->steps.empty() ? program_->final_norm : program_->steps[step].norm;
  std::vector<float> rows(state.size());
  for (size_t at = 0; at < rows.size(); at += settings.hidden)
    cpu::rms_norm(&state[at], gain.data(), settings.norm_epsilon, settings.hidden, &rows[at]);
  return rows;
}

std::vector<float> Stage::logits(std::span<const float> state) const {
  std::vector<float> rows(state.size() / program_->settings.hidden * program_->settings.vocabulary);
  backend_->compute_logits(state, rows);
  return rows;
}

bool Stage::adds_product(size_t step) const {
  return !std::holds_alternative<RoutedStep>(program_->steps[step].operation) &&
         program_->steps[step].post_norm.empty();
}

std::vector<Weight> weights_reading(const Model& model, int layer, Input input) {
  if (input == Input::FinalNorm && model.find(Role::Head) == nullptr)
    return {{Role::Embedding, kNoLayer, model.head()}};
  std::vector<Weight> weights;
  for (const Weight& weight : model.weights) {
    if (weight.layer != layer) continue;
    if (is_quantizable(weight.role) && input_of(weight.role) == input) weights.push_back(weight);
  }
  return weights;
}

void add_activity(const Model& model, int layer, Input input, int32_t expert, std::span<const float> rows,
                  std::span<const float> weights, Activities& activities) {
  for (const Weight& weight : weights_reading(model, layer, input)) {
    if (is_expert(weight.role) == (expert != kShared))
      activities.try_emplace({layer, weight.role}, weight).first->second.add(std::max(expert, 0), rows, weights);
  }
}

Dense read_rows(const Tensor& tensor, int64_t first, int64_t count, ThreadPool& pool) {
  constexpr int64_t kRowsPerTask = 64;
  Dense rows(count, tensor.row_length());
  pool.for_each((count + kRowsPerTask - 1) / kRowsPerTask, [&](int64_t task, int /*thread*/) {
    const int64_t top = task * kRowsPerTask;
    const std::span values(rows.row(top).data(), std::min(kRowsPerTask, count - top) * rows.columns);
    tensor.read_floats(first + top, values);
    // Half floats hold the scales of every block type.
    if (!(max_magnitude(values) < 65504)) {
      throw Error(tensor.source->name(),
                  "tensor " + tensor.name + " holds a value that is not finite or too large to quantize",
                  "Look for damaged weights with `lfmtool check --values`");
    }
  });
  return rows;
}

Tensor make_tensor(const Tensor& like, Type type, const std::function<void(MutableBytes)>& fill) {
  std::string content(bytes_for(type, like.elements()), '\0');
  fill(std::as_writable_bytes(std::span(content)));
  const SourcePtr source = memory_source(like.source->name(), std::move(content));
  return {like.name, type, like.shape, source, 0, source->size()};
}

Model with_layer_read(Model model, int layer) {
  for (Weight& weight : model.weights) {
    if (weight.layer != layer) continue;
    const Tensor& stored = weight.tensor;
    weight.tensor = make_tensor(stored, stored.type, [&](MutableBytes bytes) { stored.read_rows(0, bytes); });
  }
  return model;
}

void replace(Model& model, int layer, Role role, const Tensor& tensor) {
  for (Weight& weight : model.weights) {
    if (weight.layer != layer) continue;
    if (weight.role == role) weight.tensor = tensor;
  }
}

}  // namespace lfm
