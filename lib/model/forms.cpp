#include "lib/model/forms.h"

#include <fmt/core.h>

#include <algorithm>

#include "lib/model/binding.h"
#include "lib/model/gguf_settings.h"
#include "lib/model/views.h"

namespace lfm {
namespace {

void require_llama_cpp_support(const Model& model) {
  const Settings& settings = model.settings;
  const Family& family = *model.family;
  if (family.gguf_architecture.empty()) {
    throw Error(
        model.where,
        fmt::format("GGUF has no architecture for {} models, so llama.cpp could not load the file", family.model_type),
        "Convert it to a bundle instead, by a name that ends in .lfm");
  }
  const auto refuse = [&](const std::string& what) {
    throw Error(model.where,
                fmt::format("llama.cpp would run this {} model wrongly, because {}", family.model_type, what),
                "Convert it to a bundle (.lfm) or a folder instead");
  };
  if (settings.has(FeedForward::Routed) && !settings.normalize_routing) {
    refuse("it always normalizes the experts' weights, and " + model.explain(&Settings::normalize_routing));
  }
  if (family.gguf_square_attention && settings.heads * settings.head_size != settings.hidden) {
    refuse("its heads must add up to the hidden size, and " + model.explain(&Settings::head_size));
  }
  if (family.defaults.experts > 0 && !family.gguf_leading_dense && settings.has(FeedForward::Dense)) {
    refuse("it takes every layer to have experts");
  }
  if (settings.rope_scaling.kind == RopeScaling::Kind::Llama3 && !family.gguf_pairs_adjacent) {
    refuse("it applies the llama3 rope type to Llama alone");
  }
  if (family.defaults.window > 0 && !settings.has_window()) refuse("it needs a layer with a window");
  for (const auto field : {&Settings::post_norms, &Settings::head_gates}) {
    if (settings.*field != family.defaults.*field) refuse("it has no key for this: " + model.explain(field));
  }
  if (settings.has(Mixer::DeltaNet) && settings.state_size != settings.state_head_size) {
    refuse("its delta rule needs keys and values of one size, and " + model.explain(&Settings::state_head_size));
  }
  if (!turns_every_pair(settings)) refuse("these rotary sections would leave some pairs unturned");
}

HeadRun heads_of(const Settings& settings, int64_t size, bool tiled) {
  const int64_t members = settings.state_heads / settings.state_groups;
  return tiled ? HeadRun{settings.state_groups, members, size} : HeadRun{members, settings.state_groups, size};
}

}  // namespace

Model with_pairs(Model model, bool adjacent) {
  if (model.pairs_adjacent == adjacent) return model;
  model.pairs_adjacent = adjacent;
  for (Weight& weight : model.weights) {
    const Role role = weight.role;
    if (role == Role::Query || role == Role::Key || role == Role::QueryBias || role == Role::KeyBias ||
        role == Role::QueryNorm || role == Role::KeyNorm) {
      weight.tensor = pair_rows(weight.tensor, model.settings.head_size, adjacent);
    }
  }
  return model;
}

Tensor with_tiled_columns(const Tensor& tensor, const Settings& settings, bool tiled) {
  return transpose_heads(tensor, heads_of(settings, settings.state_head_size, tiled), true);
}

Model with_tiled_heads(Model model, bool tiled) {
  const Settings& settings = model.settings;
  if (std::exchange(model.heads_tiled, tiled) == tiled || settings.state_heads == settings.state_groups) return model;
  for (Weight& weight : model.weights) {
    if (weight.layer == kNoLayer || settings.layers[weight.layer].mixer != Mixer::DeltaNet) continue;
    const Role role = weight.role;
    if (role == Role::DeltaIn || role == Role::DeltaGate || role == Role::RecurrentTaps) {
      weight.tensor = transpose_heads(weight.tensor, heads_of(settings, settings.state_head_size, tiled), false);
    } else if (role == Role::DeltaStep || role == Role::DeltaRate || role == Role::StepBias || role == Role::Decay) {
      weight.tensor = transpose_heads(weight.tensor, heads_of(settings, 1, tiled), false);
    } else if (role == Role::RecurrentOut) {
      weight.tensor = with_tiled_columns(weight.tensor, settings, tiled);
    }
  }
  return model;
}

Model with_routed_scale_folded(Model model) {
  const float scale = std::exchange(model.settings.routed_scale, 1);
  for (Weight& weight : model.weights) {
    if (weight.role != Role::ExpertDown || scale == 1) continue;
    weight.tensor = transform(weight.tensor, [scale](int64_t, std::span<float> values) {
      for (float& value : values) value *= scale;
    });
  }
  return model;
}

Model with_own_head(Model model) {
  require_text_model(model, "it has no use for a head", "Choose another type");
  if (model.find(Role::Head) != nullptr) return model;
  Weight head = *std::ranges::find(model.weights, Role::Embedding, &Weight::role);
  head.role = Role::Head;
  model.weights.insert(model.weights.begin() + 1, head);
  model.settings.tied_head = false;
  return model;
}

Model in_gguf_form(Model model) {
  require_llama_cpp_support(model);
  const Family& family = *model.family;
  model = with_pairs(with_routed_scale_folded(std::move(model)), family.gguf_pairs_adjacent);
  model = with_tiled_heads(std::move(model), true);
  Settings& settings = model.settings;
  std::vector<Weight> weights;
  if (settings.rope_scaling.kind == RopeScaling::Kind::Llama3 || family.partial_rope == PartialRope::LeavesPairsStill) {
    weights.push_back({Role::RopeDivisors, kNoLayer, constant(kRopeDivisorsName, rope_divisors(settings))});
  }
  for (Weight& weight : model.weights) {
    weight.tensor.name = family.gguf_name(weight.role, weight.layer);
    weights.push_back(weight);
    if (weight.role == Role::ExpertDown && family.gguf_leading_dense && !settings.expert_bias) {
      weights.push_back(
          {Role::ExpertBias, weight.layer,
           constant(family.gguf_name(Role::ExpertBias, weight.layer), std::vector<float>(settings.experts))});
    }
  }
  model.weights = std::move(weights);
  settings.expert_bias = family.gguf_leading_dense;
  return model;
}

Model in_checkpoint_form(Model model) {
  require_text_model(model, "it is converted to GGUF only", "Give the output a name that ends in .gguf");
  model = with_tiled_heads(with_pairs(std::move(model), false), false);
  const Family& family = *model.family;
  if (model.settings.has(FeedForward::Routed) && model.settings.gating != family.defaults.gating) {
    throw Error(model.where, fmt::format("a {} config cannot state this gating function", family.model_type),
                "Keep the model as a GGUF");
  }
  std::vector<Weight> weights;
  for (const Weight& weight : model.weights) {
    const Shape& shape = weight.tensor.shape;
    for (int64_t expert = 0; expert < (is_expert(weight.role) ? shape[0] : 1); ++expert) {
      Tensor tensor =
          is_expert(weight.role) ? slice_rows(weight.tensor, expert * shape[1], {shape[1], shape[2]}) : weight.tensor;
      if (const std::optional<ValueMap> map = family.names_of(weight.role).map)
        tensor = map_values(tensor, inverse(*map));
      tensor.shape = checkpoint_shape(weight.role, tensor.shape);
      tensor.name = family.checkpoint_name(weight.role, weight.layer, expert);
      if (model.vision) tensor.name = wrapped_name(std::move(tensor.name));
      weights.push_back({weight.role, weight.layer, std::move(tensor), weight.stored, expert});
    }
  }
  model.weights = std::move(weights);
  return model;
}

void drop_redundant_head(Model& model) {
  const Tensor* head = model.find(Role::Head);
  if (head == nullptr || !model.settings.tied_head) return;
  const int64_t step = std::max<int64_t>(1, (1 << 20) / head->row_length());
  std::vector<float> stored, embedded;
  for (int64_t row = 0; row < head->rows(); row += step) {
    stored.resize(std::min(step, head->rows() - row) * head->row_length());
    embedded.resize(stored.size());
    head->read_floats(row, stored);
    model.find(Role::Embedding)->read_floats(row, embedded);
    if (stored != embedded) {
      model.settings.tied_head = false;
      return;
    }
  }
  std::erase_if(model.weights, [](const Weight& weight) { return weight.role == Role::Head; });
}

}  // namespace lfm
