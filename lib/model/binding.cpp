#include "lib/model/binding.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "lib/model/gguf_settings.h"
#include "lib/model/mismatches.h"
#include "lib/model/views.h"

namespace lfm {
namespace {

bool is_float8(Type type) { return type == Type::F8_E4M3 || type == Type::F8_E5M2; }

/// The rows and columns that share one FP8 scale, where the config states them.
Shape float8_block(const Json& quantization) {
  const Json* block = quantization.contains("weight_block_size") ? &quantization["weight_block_size"] : nullptr;
  const auto groups = quantization.find("config_groups");
  if (groups != quantization.end() && groups->is_object() && !groups->empty()) {
    const Json::json_pointer path("/weights/block_structure");
    if (groups->front().contains(path)) block = &groups->front()[path];
  }
  const auto positive = [](const Json& size) { return size.is_number_integer() && size > 0; };
  const bool stated =
      block != nullptr && block->is_array() && block->size() == 2 && std::ranges::all_of(*block, positive);
  return stated ? block->get<Shape>() : Shape();
}

/// `scales` has one value for the tensor, for each row, or for each block of a matrix.
Tensor apply_scales(const Tensor& tensor, const Tensor& scales, const Shape& stated_block) {
  const int64_t rows = tensor.rows(), columns = tensor.row_length();
  const int64_t across = scales.shape.size() < 2 ? 1 : scales.row_length(),
                down = across > 0 ? scales.elements() / across : 0;
  const auto block_along = [&](size_t axis, int64_t size, int64_t count) -> int64_t {
    if (!stated_block.empty() && (size + stated_block[axis] - 1) / stated_block[axis] == count)
      return stated_block[axis];
    if (count > 0 && size % count == 0) return size / count;
    throw Error(scales.source->name(),
                fmt::format("the scales {} {} do not fit their tensor {}", scales.name, to_string(scales.shape),
                            to_string(tensor.shape)),
                "Start from the model's unquantized weights");
  };
  const int64_t height = block_along(0, rows, down), width = block_along(1, columns, across);
  return transform(tensor, [=](int64_t first_row, std::span<float> values) {
    const int64_t count = std::ssize(values) / columns, top = first_row / height;
    std::vector<float> factors(((first_row + count - 1) / height - top + 1) * across);
    slice_rows(scales, 0, {down, across}).read_floats(top, factors);
    for (int64_t row = 0; row < count; ++row) {
      const float* factor = &factors[((first_row + row) / height - top) * across];
      for (int64_t start = 0; start < columns; start += width, ++factor) {
        for (float& value : values.subspan(row * columns + start, std::min(width, columns - start))) value *= *factor;
      }
    }
  });
}

constexpr std::string_view kPlainPrefix = "model.";

/// Where a wrapper keeps the language model's layers and its head.
struct Nesting {
  std::string_view prefix, before_head;
};
constexpr Nesting kNestings[] = {{"model.language_model.", ""}, {"lfm.model.", "lfm."}};

/// Where a model without a head of its own keeps its layers, if not at the top.
constexpr std::string_view kBarePrefixes[] = {kPlainPrefix, "lfm2."};

std::string explain(const Dimension& dimension, const Model& model) {
  if (dimension.first == nullptr) return "the size is fixed";
  std::string text =
      model.explain(dimension.first) + (dimension.second ? " and " + model.explain(dimension.second) : "");
  for (const Dimension& term : dimension.plus) {
    if (term.first != dimension.first) text += " and " + explain({term.first, term.second}, model);
  }
  return text;
}

class Binder {
 public:
  Binder(const Checkpoint& checkpoint, const Json& config, bool is_wrapped, Model& model)
      : model_(model), gguf_(checkpoint.container == Container::Gguf), is_wrapped_(is_wrapped), problems_(model.where) {
    const bool is_bare = model.family->purpose != Purpose::Text;
    if (is_bare) nesting_.prefix = "";
    stored_.reserve(checkpoint.tensors.size());
    for (const Tensor& tensor : checkpoint.tensors) {
      // These repeat what the settings say.
      const bool derived = tensor.name.ends_with("rotary_emb.inv_freq") || (gguf_ && tensor.name == kRopeDivisorsName);
      stored_.emplace(tensor.name, Stored{&tensor, derived});
      for (const Nesting& nesting : kNestings) {
        if (!model.family->wrappers.empty() && tensor.name.starts_with(nesting.prefix)) nesting_ = nesting;
      }
      for (const std::string_view prefix : kBarePrefixes) {
        if (is_bare && tensor.name.starts_with(prefix)) nesting_.prefix = prefix;
      }
    }

    if (gguf_) spare_layers_ = spare_layers(checkpoint.metadata, *model.family);
    if (const auto found = config.find("quantization_config"); found != config.end() && found->is_object()) {
      const Json method = found->value("quant_method", Json());
      scheme_ = method.is_string() ? method.get<std::string>() : "an unnamed scheme";
      block_ = float8_block(*found);
    }
  }

  void bind_ends() {
    const bool has_head = stored_.contains(name_of(Role::Head, kNoLayer));
    if (has_head && model_.settings.tied_head && !stored_.contains(name_of(Role::Embedding, kNoLayer))) {
      // Saving drops one of two tied tensors, and some tools drop the embedding.
      bind(Role::Embedding, kNoLayer, take(name_of(Role::Head, kNoLayer), Role::Embedding));
    } else {
      bind(Role::Embedding, kNoLayer);
      if (has_head) bind(Role::Head, kNoLayer);
    }
    if (!has_head && !model_.settings.tied_head && model_.family->purpose == Purpose::Text) {
      problems_.add("missing-head",
                    fmt::format("the head {} is missing, although {}", name_of(Role::Head, kNoLayer),
                                model_.explain(&Settings::tied_head)),
                    "Save the head too, or set that key to true if the embedding is the head");
    }
  }

  void bind_all() {
    if (model_.family->purpose != Purpose::Draft) bind_ends();  // A draft borrows its target's.
    for (const Role role : outer_roles(model_.settings)) bind(role, kNoLayer);
    for (int layer = 0; layer < model_.settings.layer_count; ++layer) {
      for (const Role role : roles_of(model_.settings.layers[layer], model_.settings)) bind(role, layer);
    }
  }

  void report(const Checkpoint& checkpoint, Findings& findings) {
    std::set<std::string> parts;
    int64_t left_out = 0;
    for (const Tensor& tensor : checkpoint.tensors) {
      if (stored_.at(tensor.name).claimed || (model_.vision && is_beside_language_model(tensor.name))) continue;
      if (const std::string& name = tensor.name; is_spare(name)) {
        const bool is_nested = gguf_ || name.starts_with(kPlainPrefix);
        parts.insert(name.substr(0, name.find('.', is_nested ? name.find('.') + 1 : 0)));
        ++left_out;
        continue;
      }
      problems_.add_unknown(tensor.name, model_.family->model_type);
    }
    if (left_out > 0) {
      findings.add("left-out", Severity::Warning, model_.where,
                   fmt::format("only the language model is used, and {} tensors of {:.200} are left out", left_out,
                               fmt::format("{}", fmt::join(parts, ", "))),
                   "Keep the source if you need those parts");
    }
    if (!scheme_.empty() && !problems_.empty()) {
      findings.add("packed-weights", Severity::Error, model_.where,
                   fmt::format("the weights are packed by {}, in a form that lfmtool cannot decode", scheme_),
                   "Start from the model's unquantized weights");
    }
    problems_.report(findings);
  }

  bool is_spare(const std::string& name) const {
    for (int64_t i = 0; i < spare_layers_; ++i) {
      if (name.starts_with(fmt::format("blk.{}.", model_.settings.layer_count + i))) return true;
    }
    // An unknown tensor beside the head may be its bias or its packed form.
    if (is_wrapped_ && nesting_.prefix != kPlainPrefix)
      return !name.starts_with(nesting_.prefix) && !name.contains("lm_head");
    return std::ranges::any_of(model_.family->spare_prefixes,
                               [&](std::string_view prefix) { return name.starts_with(prefix); });
  }

 private:
  struct Stored {
    const Tensor* tensor;
    bool claimed;
  };

  std::string name_of(Role role, int layer, int64_t expert = 0) const {
    if (gguf_) return model_.family->gguf_name(role, layer);
    std::string name = model_.family->checkpoint_name(role, layer, expert);
    if (role == Role::Head) return std::string(nesting_.before_head) + name;
    if (name.starts_with(kPlainPrefix)) name.replace(0, kPlainPrefix.size(), nesting_.prefix);
    const TensorName& names = model_.family->names_of(role);
    if (names.alias.empty() || stored_.contains(name)) return name;
    const std::string other = name.substr(0, name.size() - names.checkpoint.size()) + std::string(names.alias);
    return stored_.contains(other) ? other : name;
  }

  const Tensor* claim(const std::string& name) {
    const auto found = stored_.find(name);
    if (found == stored_.end()) return nullptr;
    found->second.claimed = true;
    return found->second.tensor;
  }

  std::optional<Tensor> take(const std::string& name, Role role) { return take(name, role, dimensions_of(role)); }

  /// The tensor, if it is there and has these dimensions.
  std::optional<Tensor> take(const std::string& name, Role role, const std::vector<Dimension>& dimensions) {
    const Tensor* stored = claim(name);
    if (stored == nullptr) {
      problems_.add_missing(name);
      return std::nullopt;
    }
    Tensor tensor = *stored;
    // A depthwise convolution has a middle dimension of one.
    if (tensor.shape.size() == 3 && dimensions.size() == 2 && tensor.shape[1] == 1)
      tensor.shape.erase(tensor.shape.begin() + 1);
    if (!is_quantizable(role) && !is_quantized(tensor.type)) {
      const Shape plain = shape_of(role, model_.settings);
      if (tensor.shape == checkpoint_shape(role, plain) || tensor.shape == gguf_shape(role, plain, model_.settings))
        tensor.shape = plain;
    }
    if (!has_shape(tensor, dimensions)) return std::nullopt;
    if (is_plain_float(tensor.type) || is_quantized(tensor.type)) return tensor;
    if (is_float8(tensor.type)) {
      claim(name.substr(0, name.rfind('.')) + ".input_scale");  // For activations, which we keep wide.
      for (const char* suffix : {"_scale_inv", "_scale"}) {
        if (const Tensor* scales = claim(name + suffix)) return apply_scales(tensor, *scales, block_);
      }
      if (scheme_.empty()) return tensor;
    }
    problems_.add_packed(name, tensor.type);
    return std::nullopt;
  }

  bool has_shape(const Tensor& tensor, const std::vector<Dimension>& dimensions) {
    const Dimension* wrong = tensor.shape.size() == dimensions.size() ? nullptr : &dimensions.front();
    Shape expected;
    for (const Dimension& dimension : dimensions) {
      expected.push_back(dimension.size(model_.settings));
      if (wrong == nullptr && tensor.shape[expected.size() - 1] != expected.back()) wrong = &dimension;
    }
    if (wrong == nullptr) return true;
    const std::string reason = explain(*wrong, model_);
    problems_.add("shape-mismatch",
                  fmt::format("tensor {} has the shape {}, not {}, where {}", tensor.name, to_string(tensor.shape),
                              to_string(expected), reason),
                  "Correct that setting, or use the settings that belong to these weights", reason);
    return false;
  }

  std::optional<Tensor> take_experts(Role role, int layer) {
    const std::string first = name_of(role, layer), stem = first.substr(0, first.rfind(".0.") + 1);
    const std::string fused = stem + (role == Role::ExpertDown ? "down_proj" : "gate_up_proj");
    if (stored_.contains(fused)) return role == Role::ExpertDown ? take(fused, role) : take_fused_half(fused, role);

    const char* renamed = role == Role::ExpertGate ? ".gate_proj.weight"
                          : role == Role::ExpertUp ? ".up_proj.weight"
                                                   : ".down_proj.weight";
    const bool is_renamed = stored_.contains(stem + "0" + renamed);
    std::vector<Dimension> dimensions = dimensions_of(role);
    dimensions.erase(dimensions.begin());
    std::vector<Tensor> parts;
    for (int64_t expert = 0; expert < model_.settings.experts; ++expert) {
      const std::string name = is_renamed ? stem + std::to_string(expert) + renamed : name_of(role, layer, expert);
      if (std::optional<Tensor> part = take(name, role, dimensions)) parts.push_back(std::move(*part));
    }
    return std::ssize(parts) == model_.settings.experts ? std::optional(stack(std::move(parts))) : std::nullopt;
  }

  /// For each expert, a fused tensor holds the gate's rows and then those of the up projection.
  std::optional<Tensor> take_fused_half(const std::string& name, Role role) {
    std::vector<Dimension> dimensions = dimensions_of(role);
    dimensions[1].times = 2;
    const std::optional<Tensor> fused = take(name, role, dimensions);
    if (!fused) return std::nullopt;
    const Settings& settings = model_.settings;
    std::vector<Tensor> parts;
    for (int64_t half = role == Role::ExpertGate ? 0 : 1; half < 2 * settings.experts; half += 2) {
      parts.push_back(slice_rows(*fused, half * settings.expert_width, {settings.expert_width, settings.hidden}));
    }
    return stack(std::move(parts));
  }

  void bind(Role role, int layer) {
    bind(role, layer, is_expert(role) && !gguf_ ? take_experts(role, layer) : take(name_of(role, layer), role));
  }

  void bind(Role role, int layer, std::optional<Tensor> tensor) {
    if (!tensor) return;
    const Type stored = stored_.at(tensor->name).tensor->type;
    if (const std::optional<ValueMap> map = model_.family->names_of(role).map; map && !gguf_)
      tensor = map_values(*tensor, *map);
    model_.weights.push_back({role, layer, std::move(*tensor), stored});
  }

  Model& model_;
  bool gguf_, is_wrapped_;
  Nesting nesting_{kPlainPrefix, ""};
  int64_t spare_layers_ = 0;
  std::unordered_map<std::string_view, Stored> stored_;
  std::string scheme_;
  Shape block_;
  Mismatches problems_;
};

}  // namespace

bool is_beside_language_model(std::string_view name) {
  return !name.starts_with(kNestings[0].prefix) && !name.contains("lm_head");
}

std::string wrapped_name(std::string name) {
  return name.starts_with(kPlainPrefix) ? name.replace(0, kPlainPrefix.size(), kNestings[0].prefix) : name;
}

std::vector<Tensor> tensors_left_out(const Checkpoint& checkpoint, Model model) {
  const Binder binder(checkpoint, Json(), model.family->purpose == Purpose::Text, model);
  std::vector<Tensor> tensors = checkpoint.tensors;
  std::erase_if(tensors, [&](const Tensor& tensor) { return !binder.is_spare(tensor.name); });
  return tensors;
}

void bind_weights(const Checkpoint& checkpoint, const Json& config, bool is_wrapped, Model& model, Findings& findings) {
  Binder binder(checkpoint, config, is_wrapped, model);
  binder.bind_all();
  binder.report(checkpoint, findings);
}

}  // namespace lfm
