#include "lib/run/program.h"

#include <algorithm>
#include <cmath>

#include "lib/model/views.h"
#include "lib/run/matrix_loader.h"

namespace lfm {
namespace {

class Lowering : public MatrixLoader {
 public:
  Lowering(const Model& model, Program& program) : MatrixLoader(program.storage), model_(model) {}

  using MatrixLoader::matrix;
  Matrix matrix(Role role, int layer) { return matrix(*model_.find(role, layer), role); }

  Vector vector(Role role, int layer) const {
    const Tensor* tensor = model_.find(role, layer);
    return tensor == nullptr ? Vector() : tensor->read_floats();
  }

  /// The gain of a norm over `size` values, if the model has that norm.
  Vector gain(Role role, int layer, int64_t size) const {
    return model_.settings.weightless_norms ? Vector(size, 1) : vector(role, layer);
  }
  Vector gain(Role role, int layer) const { return gain(role, layer, model_.settings.hidden); }

  Step mixer(int layer) {
    Step step{layer, gain(Role::MixerNorm, layer), vector(Role::MixerPostNorm, layer)};
    const Mixer kind = model_.settings.layers[layer].mixer;
    if (kind == Mixer::Attention) {
      step.operation = attention(layer);
    } else if (kind == Mixer::ShortConv) {
      step.operation = ConvStep{matrix(Role::ConvIn, layer), matrix(Role::ConvOut, layer), taps(Role::ConvTaps, layer)};
    } else if (kind == Mixer::OuterConv) {
      step.operation = outer_conv(layer);
    } else {
      step.operation = kind == Mixer::DeltaNet ? delta_net(layer) : state_space(layer);
    }
    return step;
  }

  Step feed_forward(int layer) {
    Step step{layer, gain(Role::FeedForwardNorm, layer), vector(Role::FeedForwardPostNorm, layer)};
    if (model_.settings.layers[layer].feed_forward == FeedForward::Dense) {
      step.operation = DenseStep{model_.settings.squared_relu ? Matrix() : matrix(Role::Gate, layer),
                                 matrix(Role::Up, layer), matrix(Role::Down, layer)};
      return step;
    }
    RoutedStep routed{router(Role::Router, layer), vector(Role::ExpertBias, layer)};
    if (model_.settings.shared_width > 0) {
      routed.shared = {
          router(Role::SharedRouter, layer),
          {matrix(Role::SharedGate, layer), matrix(Role::SharedUp, layer), matrix(Role::SharedDown, layer)}};
    }
    for (int32_t expert = 0; expert < model_.settings.experts; ++expert) {
      const auto part = [&](Role role) {
        const Tensor& stacked = *model_.find(role, layer);
        return matrix(slice_rows(stacked, expert * stacked.shape[1], {stacked.shape[1], stacked.shape[2]}), role,
                      expert);
      };
      routed.experts.push_back({part(Role::ExpertGate), part(Role::ExpertUp), part(Role::ExpertDown)});
    }
    step.operation = std::move(routed);
    return step;
  }

 private:
  /// A rounded score can pick another expert, so a router always meets float32 activations.
  Matrix router(Role role, int layer) {
    const Tensor& tensor = *model_.find(role, layer);
    return matrix(tensor.type == Type::F32 ? tensor : widened(tensor), role);
  }

  Vector taps(Role role, int layer) const { return transposed(*model_.find(role, layer)).read_floats(); }

  AttentionStep attention(int layer) {
    const Settings& settings = model_.settings;
    return {matrix(settings.value_gates ? Role::GatedQuery : Role::Query, layer),
            matrix(Role::Key, layer),
            matrix(Role::Value, layer),
            matrix(Role::AttentionOut, layer),
            vector(Role::QueryBias, layer),
            vector(Role::KeyBias, layer),
            vector(Role::ValueBias, layer),
            vector(Role::AttentionOutBias, layer),
            gain(Role::QueryNorm, layer, settings.head_size),
            gain(Role::KeyNorm, layer, settings.head_size),
            settings.head_gates ? std::optional(matrix(Role::HeadGate, layer)) : std::nullopt,
            settings.layers[layer].windowed ? settings.window : 0};
  }

  ConvStep outer_conv(int layer) {
    const Settings& settings = model_.settings;
    return {matrix(Role::ConvValue, layer), matrix(Role::ConvOut, layer), taps(Role::ConvTaps, layer),
            OuterGates{matrix(Role::ConvByHead, layer), matrix(Role::ConvWithinHead, layer),
                       matrix(Role::ConvGate, layer), Vector(settings.conv_norm ? settings.hidden : 0, 1)}};
  }

  RecurrentStep recurrent(int layer) {
    const Settings& settings = model_.settings;
    return {.shape = {static_cast<int32_t>(settings.state_heads), static_cast<int32_t>(settings.state_groups),
                      static_cast<int32_t>(settings.state_size), static_cast<int32_t>(settings.state_head_size)},
            .out = matrix(Role::RecurrentOut, layer),
            .taps = taps(Role::RecurrentTaps, layer),
            .taps_bias = vector(Role::StateTapsBias, layer),
            .step_bias = vector(Role::StepBias, layer),
            .decay = vector(Role::Decay, layer),
            .skip = vector(Role::StateSkip, layer)};
  }

  RecurrentStep delta_net(int layer) {
    RecurrentStep step = recurrent(layer);
    Recurrence& shape = step.shape;
    shape.delta_rule = true;
    shape.heads_tiled = model_.heads_tiled;
    shape.keys_at = shape.groups * shape.key_size;
    shape.values_at = 2 * shape.keys_at;
    step.in = matrix(Role::DeltaIn, layer);
    step.gate = matrix(Role::DeltaGate, layer);
    step.step = matrix(Role::DeltaStep, layer);
    step.rate = matrix(Role::DeltaRate, layer);
    // Keys get the length 1, and queries that over the root of their size.
    const auto size = static_cast<float>(shape.key_size);
    step.key_gain.assign(shape.keys_at, 1 / size);
    step.key_gain.resize(shape.values_at, 1 / std::sqrt(size));
    step.key_epsilon = 1e-6F / size;
    const Vector gain = vector(Role::DeltaNorm, layer);
    for (int32_t head = 0; head < shape.heads; ++head) step.norm.append_range(gain);
    step.norm_size = shape.value_size;
    return step;
  }

  RecurrentStep state_space(int layer) {
    RecurrentStep step = recurrent(layer);
    Recurrence& shape = step.shape;
    shape.keys_at = shape.heads * shape.value_size;
    shape.queries_at = shape.keys_at + shape.groups * shape.key_size;
    Matrix rest = matrix(Role::StateIn, layer);
    const auto take = [&](int64_t rows) {
      Matrix part = rest;
      part.rows = rows;
      rest.data += part.bytes();
      return part;
    };
    step.gate = take(shape.keys_at);
    step.in = take(shape.channels());
    step.step = take(shape.heads);
    step.norm = vector(Role::StateNorm, layer);
    step.norm_size = shape.keys_at / shape.groups;
    return step;
  }

  const Model& model_;
};

struct BytesRead {
  int64_t experts_used;

  uint64_t operator()(const AttentionStep& step) const {
    return step.query.bytes() + step.key.bytes() + step.value.bytes() + step.out.bytes() +
           step.head_gate.value_or(Matrix()).bytes();
  }
  uint64_t operator()(const RecurrentStep& step) const {
    return step.in.bytes() + step.gate.bytes() + step.step.bytes() + step.out.bytes() +
           step.rate.value_or(Matrix()).bytes();
  }
  uint64_t operator()(const ConvStep& step) const {
    const std::optional<OuterGates>& outer = step.outer;
    return step.in.bytes() + step.out.bytes() +
           (outer ? outer->by_head.bytes() + outer->within_head.bytes() + outer->result.bytes() : 0);
  }
  uint64_t operator()(const DenseStep& step) const { return step.gate.bytes() + step.up.bytes() + step.down.bytes(); }
  uint64_t operator()(const RoutedStep& step) const {
    return step.router.bytes() + experts_used * (*this)(step.experts.front()) +
           (step.shared ? step.shared->router.bytes() + (*this)(step.shared->expert) : 0);
  }
};

}  // namespace

uint64_t Program::bytes_per_token() const {
  uint64_t total = head.bytes();
  for (const Step& step : steps) total += std::visit(BytesRead{settings.experts_used}, step.operation);
  return total;
}

Program lower(const Model& model, const Slice& slice, const Progress& progress) {
  require_text_model(model, "it cannot generate text", "Give a causal language model");
  Program program{.where = model.where, .settings = model.settings, .pairs_adjacent = model.pairs_adjacent};
  Lowering lowering(model, program);
  if (slice.embedding) program.embedding = lowering.matrix(Role::Embedding, kNoLayer);
  if (model.settings.embedding_norm) program.embedding_norm.assign(model.settings.hidden, 1);
  if (slice.head) {
    program.head = slice.embedding && model.find(Role::Head) == nullptr ? program.embedding
                                                                        : lowering.matrix(model.head(), Role::Head);
    program.final_norm = lowering.gain(Role::FinalNorm, kNoLayer);
  }
  for (int layer = slice.first_layer; layer < std::min<int64_t>(slice.end_layer, model.settings.layer_count); ++layer) {
    program.steps.push_back(lowering.mixer(layer));
    if (model.settings.layers[layer].feed_forward != FeedForward::None)
      program.steps.push_back(lowering.feed_forward(layer));
  }
  lowering.read_unmapped(progress);
  return program;
}

}  // namespace lfm
