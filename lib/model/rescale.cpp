#include "lib/model/rescale.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "lib/model/views.h"

namespace lfm {
namespace {

constexpr std::string_view kHeading = "lfmtool calibration 1";
constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
constexpr float kLettersPerDoubling = 6, kLetterOfOne = 32;

std::string name_of(const Junction& junction, const Model& model) {
  return model.family->gguf_name(junction.producer, junction.layer);
}

void apply(const Rescaling& rescaling, Model& model) {
  const Junction& junction = rescaling.junction;
  const auto factors = std::make_shared<const std::vector<float>>(rescaling.factors);
  for (Weight& weight : model.weights) {
    if (weight.layer != junction.layer) continue;
    const int64_t length = weight.tensor.row_length();
    if (weight.role == junction.producer || (weight.role == Role::ValueBias && junction.producer == Role::Value)) {
      const int64_t run = weight.tensor.elements() / junction.channels;
      weight.tensor = transform(weight.tensor, [=](int64_t first_row, std::span<float> values) {
        for (int64_t at = 0; at < std::ssize(values); at += run) {
          const float inverse = 1 / (*factors)[(first_row * length + at) / run];
          for (float& value : values.subspan(at, run)) value *= inverse;
        }
      });
    } else if (junction.feeds(weight)) {
      const bool by_expert = junction.producer == Role::ExpertUp;
      const int64_t rows = by_expert ? weight.tensor.shape[1] : weight.tensor.rows();
      const auto by_column = std::make_shared<std::vector<float>>(weight.tensor.rows() / rows * length);
      for (int64_t i = 0; i < std::ssize(*by_column); ++i)
        (*by_column)[i] = (*factors)[junction.channel_of(model.settings, i / length, i % length)];
      weight.tensor = transform(weight.tensor, [=](int64_t row, std::span<float> values) {
        for (int64_t at = 0; at < std::ssize(values); at += length, ++row) {
          const float* own = &(*by_column)[row / rows * length];
          for (int64_t i = 0; i < length; ++i) values[at + i] *= own[i];
        }
      });
    } else {
      continue;
    }
    // Sixteen bits would round a scaled gain, which the source held exactly.
    if (!is_quantizable(weight.role)) weight.stored = Type::F32;
  }
}

}  // namespace

bool Junction::feeds(const Weight& weight) const {
  if (weight.layer != layer || input_of(weight.role) != input) return false;
  return input != Input::FeedForwardInner || is_expert(weight.role) == is_expert(producer);
}

int64_t Junction::channel_of(const Settings& settings, int64_t expert, int64_t column) const {
  if (producer == Role::ExpertUp) return expert * settings.expert_width + column;
  if (producer != Role::Value) return column;
  const int64_t size = settings.head_size;
  return column / size / (settings.heads / settings.kv_heads) * size + column % size;
}

std::vector<Junction> junctions_of(const Model& model) {
  std::vector<Junction> junctions;
  const auto add = [&](int layer, Role producer, Input input) {
    if (const Tensor* tensor = model.find(producer, layer))
      junctions.push_back({layer, producer, input, tensor->shape.size() == 1 ? tensor->elements() : tensor->rows()});
  };
  // A tied head is also the embedding, which no norm comes before.
  if (model.find(Role::Head) != nullptr) add(kNoLayer, Role::FinalNorm, Input::FinalNorm);
  for (int layer = 0; layer < model.settings.layer_count; ++layer) {
    const Mixer mixer = model.settings.layers[layer].mixer;
    add(layer, Role::MixerNorm, Input::MixerNorm);
    if (mixer == Mixer::Attention) add(layer, Role::Value, Input::MixerInner);
    if (mixer == Mixer::ShortConv) add(layer, Role::ConvTaps, Input::MixerInner);
    if (mixer == Mixer::OuterConv && !model.settings.conv_norm) add(layer, Role::ConvGate, Input::MixerInner);
    add(layer, Role::FeedForwardNorm, Input::FeedForwardNorm);
    // Without a gate, `up` itself passes through the activation.
    if (model.find(Role::Gate, layer) != nullptr) add(layer, Role::Up, Input::FeedForwardInner);
    add(layer, Role::ExpertUp, Input::FeedForwardInner);
  }
  return junctions;
}

std::string write_calibration(const Model& model, std::span<const Rescaling> rescalings) {
  std::string record = std::string(kHeading) + "\n";
  for (const Rescaling& rescaling : rescalings) {
    record += name_of(rescaling.junction, model) + " ";
    for (const float factor : rescaling.factors) {
      const float letter = std::round(std::log2(factor) * kLettersPerDoubling) + kLetterOfOne;
      record += kLetters[static_cast<size_t>(std::clamp<float>(letter, 0, kLetters.size() - 1))];
    }
    record += "\n";
  }
  return record;
}

std::vector<Rescaling> read_calibration(const Model& model, const std::string& record) {
  std::vector<Rescaling> rescalings;
  if (record.empty()) return rescalings;
  if (!record.starts_with(kHeading) || record.find_first_of("\r\n") != kHeading.size())
    throw Error(model.where, "its record of calibration has an unknown version", "Use a newer lfmtool");
  const std::vector<Junction> junctions = junctions_of(model);
  std::array<float, 256> factor_of{};
  for (size_t i = 0; i < kLetters.size(); ++i)
    factor_of[kLetters[i]] = std::exp2((static_cast<float>(i) - kLetterOfOne) / kLettersPerDoubling);
  auto next = junctions.begin();
  std::istringstream words(record.substr(kHeading.size()));
  for (std::string name, letters; words >> name;) {
    next = std::find_if(next, junctions.end(), [&](const Junction& one) { return name_of(one, model) == name; });
    words >> letters;
    std::vector<float> factors;
    for (const unsigned char letter : letters) factors.push_back(factor_of[letter]);
    if (!words || next == junctions.end() || std::ssize(factors) != next->channels ||
        std::ranges::contains(factors, 0.0F))
      throw Error(model.where, "the record of calibration does not fit the model at " + name, "Convert it again");
    rescalings.push_back({*next++, std::move(factors)});
  }
  return rescalings;
}

Model with_calibration(Model model, const std::string& record) {
  if (model.calibration == record) return model;
  for (Rescaling& rescaling : read_calibration(model, model.calibration)) {
    for (float& factor : rescaling.factors) factor = 1 / factor;
    apply(rescaling, model);
  }
  for (const Rescaling& rescaling : read_calibration(model, record)) apply(rescaling, model);
  model.calibration = record;
  return model;
}

double calibration_leeway(const Model& model, const std::function<Type(const Weight&)>& type_of) {
  double sum = 0, count = 0;
  for (const Weight& weight : model.weights) {
    const Type type = type_of(weight);
    if (!is_quantized(type)) continue;
    const double loss = 1.6 * std::exp2(-bits_per_value(type));
    sum += static_cast<double>(weight.tensor.elements()) * loss * loss;
    count += static_cast<double>(weight.tensor.elements());
  }
  return count > 0 ? std::sqrt(sum / count) : 0;
}

}  // namespace lfm
