#include "lib/model/vision.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/model/binding.h"
#include "lib/model/mismatches.h"
#include "lib/model/vision_settings.h"

namespace lfm {
namespace {

using enum VisionPart;

std::string name_of(const VisionFamily& family, VisionPart part, int layer, bool is_bias, bool in_gguf) {
  const VisionFamily::Name& name = *std::ranges::find(family.names, part, &VisionFamily::Name::part);
  return fmt::format(fmt::runtime(in_gguf ? name.gguf : name.checkpoint), layer) + (is_bias ? ".bias" : ".weight");
}

Shape shape_of(VisionPart part, const VisionSettings& settings) {
  const int64_t width = settings.width;
  switch (part) {
    case Patches:
      return {width, settings.patch_values()};
    case Positions:
      return {settings.positions, width};
    case Query:
    case Key:
    case Value:
    case AttentionOut:
      return {width, width};
    case Up:
      return {settings.inner, width};
    case Down:
      return {width, settings.inner};
    case ProjectorNorm:
      return {settings.merged_width()};
    case ProjectorUp:
      return {settings.projector_inner, settings.merged_width()};
    case ProjectorDown:
      return {settings.output, settings.projector_inner};
    default:
      return {width};
  }
}

/// A GGUF holds the patch matrix as a convolution's kernel.
Shape kernel_shape(const VisionSettings& settings) {
  return {settings.width, Image::kChannels, settings.image.patch, settings.image.patch};
}

class VisionBinder {
 public:
  VisionBinder(const Checkpoint& checkpoint, Vision& vision)
      : vision_(vision),
        settings_(vision.settings),
        gguf_(checkpoint.container == Container::Gguf),
        problems_(vision.where) {
    for (const Tensor& tensor : checkpoint.tensors) {
      if (gguf_ || is_beside_language_model(tensor.name)) unclaimed_.emplace(key_of(tensor.name), &tensor);
    }
  }

  void bind_all() {
    if (gguf_) read_sizes();
    check_projector_norm();
    if (const int64_t side = std::llround(std::sqrt(settings_.positions)); side * side != settings_.positions)
      throw Error(vision_.where, "the vision tower's table of positions is not a square", "Correct num_patches");
    bind(Patches);
    bind(Positions, kNoLayer, false);
    for (int layer = 0; layer < settings_.layers; ++layer) {
      for (const VisionPart part : {AttentionNorm, Query, Key, Value, AttentionOut, FeedForwardNorm, Up, Down})
        bind(part, layer);
    }
    bind(FinalNorm);
    if (settings_.projector_norm) bind(ProjectorNorm);
    for (const VisionPart part : {ProjectorUp, ProjectorDown}) bind(part, kNoLayer, settings_.projector_bias);
    bind_rest();
  }

  void report(Findings& findings) { problems_.report(findings); }

 private:
  std::string key_of(std::string name) const {
    const std::string_view level = vision_.family().optional_level;
    const size_t at = name.find(level);
    return at == std::string::npos ? name : name.erase(at, level.size());
  }

  const Tensor* peek(VisionPart part, int layer = kNoLayer) const {
    const auto found = unclaimed_.find(key_of(name_of(vision_.family(), part, layer, false, gguf_)));
    return found == unclaimed_.end() ? nullptr : found->second;
  }

  /// An mmproj file has no keys for these.
  void read_sizes() {
    settings_.projector_norm = peek(ProjectorNorm) != nullptr;
    if (const Tensor* table = peek(Positions)) settings_.positions = std::max<int64_t>(table->rows(), 1);
    if (const Tensor* up = peek(ProjectorUp)) settings_.projector_inner = std::max<int64_t>(up->rows(), 1);
  }

  void check_projector_norm() {
    const bool stored = peek(ProjectorNorm) != nullptr;
    if (stored == settings_.projector_norm || peek(ProjectorUp) == nullptr) return;
    problems_.add("projector-layernorm",
                  fmt::format("projector_use_layernorm is {}, but the projector's layer_norm weights are {}",
                              stored ? "false" : "true or absent", stored ? "there" : "missing"),
                  fmt::format("Set it to {} in config.json", stored));
    settings_.projector_norm = stored;
  }

  void bind(VisionPart part, int layer = kNoLayer, bool has_bias = true) {
    const Shape shape = shape_of(part, settings_);
    take(part, layer, false, shape);
    if (has_bias) take(part, layer, true, {shape.front()});
  }

  void take(VisionPart part, int layer, bool is_bias, const Shape& shape) {
    const std::string name = name_of(vision_.family(), part, layer, is_bias, gguf_);
    const auto found = unclaimed_.extract(key_of(name));
    if (found.empty()) return problems_.add_missing(name);
    Tensor tensor = *found.mapped();
    const Shape expected = gguf_ && part == Patches && !is_bias ? kernel_shape(settings_) : shape;
    if (tensor.shape != expected) {
      return problems_.add("shape-mismatch",
                           fmt::format("tensor {} has the shape {}, where the settings give {}", tensor.name,
                                       to_string(tensor.shape), to_string(expected)),
                           "Use the vision tower's and the projector's settings that belong to these weights");
    }
    tensor.shape = shape;
    keep({part, layer, is_bias, std::move(tensor)});
  }

  void keep(VisionWeight weight) {
    if (is_plain_float(weight.stored) || is_quantized(weight.stored))
      return vision_.weights.push_back(std::move(weight));
    problems_.add_packed(weight.tensor.name, weight.stored);
  }

  void bind_rest() {
    // llama.cpp's converter leaves in the layers that it does not count.
    for (int layer = static_cast<int>(settings_.layers); gguf_ && peek(Query, layer) != nullptr; ++layer) {
      const std::string query = peek(Query, layer)->name,
                        stem = query.substr(0, query.rfind('.', query.rfind('.') - 1) + 1);
      std::erase_if(unclaimed_, [&](const auto& entry) { return entry.first.starts_with(stem); });
    }
    const std::string prefix = key_of(std::string(vision_.family().unused_prefix));
    for (const auto& [key, tensor] : unclaimed_) {
      if (key.starts_with(prefix) && tensor->elements() > 0) {
        keep({Unused, kNoLayer, false, *tensor});
      } else {
        problems_.add_unknown(tensor->name, vision_.wrapper->model_type);
      }
    }
  }

  Vision& vision_;
  VisionSettings& settings_;
  bool gguf_;
  std::map<std::string, const Tensor*> unclaimed_;
  Mismatches problems_;
};

/// Each row, which is a matrix of `rows` rows, transposed.
Tensor with_rows_transposed(const Tensor& tensor, int64_t rows) {
  const int64_t length = tensor.row_length(), columns = length / rows;
  return transform(tensor, [=](int64_t /*first_row*/, std::span<float> values) {
    const std::vector<float> stored(values.begin(), values.end());
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = stored[i - i % length + i % rows * columns + i % length / rows];
  });
}

}  // namespace

const Tensor* Vision::find(VisionPart part, int layer, bool is_bias) const {
  const auto found = std::ranges::find_if(weights, [&](const VisionWeight& weight) {
    return weight.part == part && weight.layer == layer && weight.is_bias == is_bias;
  });
  return found == weights.end() ? nullptr : &found->tensor;
}

const Wrapper* find_vision_wrapper(std::string_view name, bool in_gguf) {
  for (const Family& family : all_families()) {
    for (const Wrapper& wrapper : family.wrappers) {
      if (wrapper.vision != nullptr && name == (in_gguf ? wrapper.vision->gguf_projector : wrapper.model_type))
        return &wrapper;
    }
  }
  return nullptr;
}

Vision describe_vision(const Checkpoint& checkpoint, const Wrapper& wrapper, std::optional<int64_t> output,
                       Findings& findings) {
  Vision vision{.where = checkpoint.where, .wrapper = &wrapper, .planar = checkpoint.container == Container::Gguf};
  vision.settings.output = output.value_or(0);
  read_vision_settings(checkpoint, vision, findings);
  if (output && vision.settings.output != *output) {
    throw Error(
        vision.where,
        fmt::format("it makes rows of {} values, and the language model takes {}", vision.settings.output, *output),
        "Use the mmproj file that belongs to this model");
  }
  VisionBinder binder(checkpoint, vision);
  binder.bind_all();
  binder.report(findings);
  return vision;
}

Vision with_projector_biases(Vision vision) {
  if (std::exchange(vision.settings.projector_bias, true)) return vision;
  for (const VisionPart part : {ProjectorUp, ProjectorDown}) {
    vision.weights.push_back({part, kNoLayer, true,
                              constant(name_of(vision.family(), part, kNoLayer, true, vision.planar),
                                       std::vector<float>(shape_of(part, vision.settings).front()))});
  }
  return vision;
}

Vision in_container_form(Vision vision, Container container) {
  const bool gguf = container == Container::Gguf;
  if (vision.planar == gguf) return vision;
  vision.planar = gguf;
  vision = with_projector_biases(std::move(vision));
  std::erase_if(vision.weights, [](const VisionWeight& weight) { return weight.part == Unused; });
  const int64_t side = vision.settings.image.patch;
  for (VisionWeight& weight : vision.weights) {
    weight.tensor.name = name_of(vision.family(), weight.part, weight.layer, weight.is_bias, gguf);
    if (weight.part == Patches && !weight.is_bias)
      weight.tensor = with_rows_transposed(weight.tensor, gguf ? side * side : Image::kChannels);
  }
  return vision;
}

Shape stored_shape(const Vision& vision, const VisionWeight& weight) {
  return vision.planar && weight.part == Patches && !weight.is_bias ? kernel_shape(vision.settings)
                                                                    : weight.tensor.shape;
}

TokenId image_token_of(const Vision& vision, const Vocabulary& vocabulary) {
  const std::string_view token = vision.family().image_token;
  const int64_t id = std::ranges::find(vocabulary.tokens, token) - vocabulary.tokens.begin();
  if (id == std::ssize(vocabulary.tokens) || !is_added(vocabulary.types[id])) {
    throw Error(vocabulary.where,
                fmt::format("the tokenizer has no special token {}, so no image can be placed", token),
                "Use the tokenizer that belongs to this model");
  }
  if (vision.image_token_id.value_or(id) != id) {
    throw Error(vision.where,
                fmt::format("image_token_id is {}, but the tokenizer has {} at {}", *vision.image_token_id, token, id),
                "Correct it in config.json");
  }
  return static_cast<TokenId>(id);
}

std::vector<std::string> markers_of(const Vision& vision, const Tiling& tiling) {
  const VisionFamily& family = vision.family();
  std::vector<std::string> markers;
  markers.reserve(tiling.grid.area() + 1);
  for (int64_t i = 0; i < tiling.grid.area(); ++i)
    markers.push_back(
        fmt::format(fmt::runtime(family.tile_token), i / tiling.grid.width + 1, i % tiling.grid.width + 1));
  if (tiling.whole) markers.emplace_back(markers.empty() ? "" : family.thumbnail_token);
  markers.front().insert(0, family.start_token);
  markers.emplace_back(family.end_token);
  return markers;
}

}  // namespace lfm
