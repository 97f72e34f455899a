#include "lib/calibrate/weights.h"

#include <algorithm>

#include "quant/codec.h"

namespace lfm {
namespace {

/// A tensor in memory with the name and shape of `like`. `fill` writes its bytes.
Tensor make_tensor(const Tensor& like, Type type, const std::function<void(MutableBytes)>& fill) {
  std::string content(bytes_for(type, like.elements()), '\0');
  fill(std::as_writable_bytes(std::span(content)));
  const SourcePtr source = memory_source(like.source->name(), std::move(content));
  return {like.name, type, like.shape, source, 0, source->size()};
}

}  // namespace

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

Tensor rewritten(const Weight& weight, Type type, ThreadPool& pool, const std::function<void(WeightRows)>& encode) {
  constexpr int64_t kChunkRows = 2048;
  const Tensor& tensor = weight.tensor;
  const int64_t rows = tensor.rows() / (is_expert(weight.role) ? tensor.shape.front() : 1);
  const uint64_t row_bytes = bytes_for(type, tensor.row_length());
  return make_tensor(tensor, type, [&](MutableBytes bytes) {
    for (int64_t first = 0, count = 0; first < tensor.rows(); first += count) {
      count = std::min(kChunkRows, rows - first % rows);
      encode({is_expert(weight.role) ? static_cast<int32_t>(first / rows) : kShared, first % rows,
              read_rows(tensor, first, count, pool), bytes.subspan(first * row_bytes, count * row_bytes)});
    }
  });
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
