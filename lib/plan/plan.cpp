#include "lib/plan/plan.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "lib/model/forms.h"
#include "lib/model/vision.h"

namespace lfm {
namespace {

constexpr const char* kGroups[] = {"embedding", "head",    "attention",   "conv",  "recurrent",
                                   "ffn",       "experts", "projections", "vision"};

const char* group_of(Role role) {
  if (role == Role::Embedding) return "embedding";
  if (role == Role::Head) return "head";
  if (role >= Role::Projection && role <= Role::MarkovOut) return "projections";
  if (role >= Role::ConvIn && role <= Role::ConvOut) return "conv";
  if (role >= Role::DeltaIn && role <= Role::RecurrentOut) return "recurrent";
  if (role >= Role::Gate && role <= Role::SharedDown) return "ffn";
  return is_expert(role) ? "experts" : "attention";
}

std::string stem_of(std::string_view name) { return std::string(name.substr(0, name.rfind('.'))); }

/// Every name by which a rule can select the weight.
std::vector<std::string> aliases_of(const Weight& weight, const Model& model) {
  const Family& family = *model.family;
  std::vector<std::string> names = {group_of(weight.role), stem_of(family.gguf_name(weight.role, kNoLayer)),
                                    family.gguf_name(weight.role, weight.layer),
                                    family.checkpoint_name(weight.role, weight.layer)};
  if (weight.role == Role::Embedding && model.find(Role::Head) == nullptr) names.emplace_back("head");
  if (weight.role == Role::DeltaIn) names.emplace_back("attn_v");  // It holds the values, and llama.cpp treats it so.
  return names;
}

bool matches(const std::string& selector, const std::string& name) {
  return fnmatch(selector.c_str(), name.c_str(), 0) == 0;
}

/// A recipe may serve several families, so it may name a part that this model lacks. Anything else is a slip.
void require_known(const std::string& selector, const Recipe& recipe) {
  if (std::ranges::contains(kGroups, selector)) return;
  for (const Family& family : all_families()) {
    for (const TensorName& name : family.tensors) {
      if (is_quantizable(name.role) && matches(selector, stem_of(name.gguf))) return;
    }
  }
  throw Error(recipe.where, selector + " matches none of the model's quantizable tensors",
              "See the names with `lfmtool convert --dry-run --tensors`");
}

/// For each weight, the last rule that applies, or null for one that is never quantized.
std::vector<const Rule*> choose_rules(const Model& model, const Recipe& recipe) {
  const Settings& settings = model.settings;
  // llama.cpp asks the first layer, which in an LFM2 has no heads.
  const int64_t gqa =
      settings.heads > 0 && settings.layers[0].mixer != Mixer::ShortConv ? settings.heads / settings.kv_heads : 0;
  std::vector<std::vector<std::string>> aliases;
  aliases.reserve(model.weights.size());
  for (const Weight& weight : model.weights) {
    aliases.push_back(is_quantizable(weight.role) ? aliases_of(weight, model) : std::vector<std::string>());
  }
  std::vector<const Rule*> chosen(model.weights.size());
  for (const Rule& rule : recipe.rules) {
    // GGUF's name for the head reaches a tied one too, as llama-quantize's --output-tensor-type does.
    const std::string selector = rule.selector == "output" ? "head" : rule.selector;
    std::vector<size_t> matched;
    std::vector<int> layers;
    for (size_t i = 0; i < aliases.size(); ++i) {
      if (std::ranges::none_of(aliases[i], [&](const std::string& name) { return matches(selector, name); })) continue;
      matched.push_back(i);
      if (layers.empty() || layers.back() != model.weights[i].layer) layers.push_back(model.weights[i].layer);
    }
    if (matched.empty()) require_known(rule.selector, recipe);
    for (const size_t i : matched) {
      const int layer = model.weights[i].layer;
      const Place place{layer,
                        std::ranges::lower_bound(layers, layer) - layers.begin(),
                        std::ssize(layers),
                        gqa,
                        settings.experts,
                        settings.layer_count};
      if (std::ranges::all_of(rule.conditions, [&](const Condition& condition) { return condition.holds(place); }))
        chosen[i] = &rule;
    }
  }
  return chosen;
}

Encoding wanted_for(const Weight& weight, const Rule& rule, Container container) {
  if (rule.choice == Rule::Choice::Fixed) return rule.encoding;
  const Type stored = weight.stored;
  if (rule.choice == Rule::Choice::SixteenBits) return {stored == Type::BF16 ? Type::BF16 : Type::F16};
  if (is_quantized(stored)) return {container == Container::Safetensors ? Type::F32 : stored};
  return {is_plain_float(stored) ? stored : Type::BF16};
}

/// The type of a norm, bias, router or set of taps.
Type small_type(const Weight& weight, const Recipe& recipe, Container container) {
  if (container == Container::Gguf || !is_plain_float(weight.stored)) return Type::F32;
  const Rule& everything = recipe.rules.front();
  const bool follows = everything.choice == Rule::Choice::Fixed && is_plain_float(everything.encoding.type);
  const bool is_delicate =
      weight.role == Role::ExpertBias || weight.role == Role::Decay || weight.role == Role::StepBias;
  return follows && !is_delicate ? everything.encoding.type : weight.stored;
}

/// llama.cpp's substitutes for a type whose blocks do not fit the row.
Type fitting(Type type, int64_t row_length) {
  if (row_length % info(type).block_values == 0) return type;
  if (row_length % 32 != 0) return Type::F16;
  switch (type) {
    case Type::Q4_K:
      return Type::Q5_0;
    case Type::Q5_K:
      return Type::Q5_1;
    case Type::Q6_K:
      return Type::Q8_0;
    case Type::IQ4_XS:
      return Type::IQ4_NL;
    default:
      return Type::Q4_0;
  }
}

PlannedTensor plan_tensor(const Weight& weight, Encoding wanted, const Plan& plan, const std::string& where) {
  if (plan.container == Container::Safetensors && !is_plain_float(wanted.type)) {
    throw Error(plan.recipe.where, fmt::format("a folder cannot hold {} tensors", name_of(wanted.type)),
                "Give the output a name that ends in .gguf or .lfm");
  }
  const Type type = fitting(wanted.type, weight.tensor.row_length());
  PlannedTensor planned{weight, type == wanted.type ? wanted : Encoding{type}, wanted.type};
  require_decodable(weight.tensor);
  if (!planned.is_copied() && !can_encode(type)) {
    throw Error(where, fmt::format("tensor {} changes, and {} cannot be written", weight.tensor.name, name_of(type)),
                "Choose a type with --type");
  }
  return planned;
}

void plan_vision(const Vision& vision, Plan& plan) {
  const Rule rule = vision_rule(plan.recipe);
  const bool gguf = plan.container == Container::Gguf;
  for (const VisionWeight& part : vision.weights) {
    Weight weight{Role::Vision, part.layer, part.tensor, part.stored};
    weight.tensor.shape = stored_shape(vision, part);
    Encoding wanted = wanted_for(weight, rule, plan.container);
    // llama.cpp's convolution takes F16 or F32.
    const bool is_half_kernel = weight.tensor.shape.size() == 4 && wanted.type == Type::F16;
    if (!part.is_quantizable() && !is_half_kernel) wanted = {small_type(weight, plan.recipe, plan.container)};
    (gguf ? plan.projector : plan.tensors).push_back(plan_tensor(weight, wanted, plan, vision.where));
  }
}

}  // namespace

Rule vision_rule(const Recipe& recipe) {
  Rule chosen = recipe.rules.front();
  if (chosen.choice == Rule::Choice::Fixed && is_quantized(chosen.encoding.type)) chosen.encoding = {Type::Q8_0};
  for (const Rule& rule : recipe.rules) {
    if (rule.selector != "vision") continue;
    if (!rule.conditions.empty())
      throw Error(recipe.where, "the rule for vision has a condition", "Give the whole tower one type");
    chosen = rule;
  }
  return chosen;
}

Tensor PlannedTensor::output() const {
  return {source.tensor.name,
          encoding.type,
          source.tensor.shape,
          nullptr,
          0,
          bytes_for(encoding.type, source.tensor.elements())};
}

bool PlannedTensor::is_requantized() const {
  return !is_plain_float(source.stored) && !is_copied() && is_quantized(encoding.type);
}

std::optional<uint32_t> Plan::file_type() const {
  if (recipe.file_type) return recipe.file_type;
  const Type type = std::ranges::find_if(tensors, [](const PlannedTensor& tensor) {
                      return is_quantizable(tensor.source.role);
                    })->encoding.type;
  const bool uniform = std::ranges::all_of(tensors, [&](const PlannedTensor& tensor) {
    return tensor.encoding.type == type || !is_quantizable(tensor.source.role);
  });
  return uniform && is_plain_float(type) ? preset(name_of(type)).file_type : std::nullopt;
}

uint64_t bytes_of(std::span<const PlannedTensor> tensors) {
  uint64_t total = 0;
  for (const PlannedTensor& tensor : tensors) total += tensor.output().bytes;
  return total;
}

int64_t Plan::parameters() const {
  int64_t total = 0;
  for (const PlannedTensor& tensor : tensors) total += tensor.source.tensor.elements();
  return total;
}

Plan make_plan(Model model, const Recipe& recipe, Container container) {
  if (recipe.own_head) model = with_own_head(std::move(model));
  model = container == Container::Gguf ? in_gguf_form(std::move(model)) : in_checkpoint_form(std::move(model));
  const std::vector<const Rule*> rules = choose_rules(model, recipe);
  Plan plan{recipe, container};
  for (size_t i = 0; i < rules.size(); ++i) {
    Weight& weight = model.weights[i];
    if (container == Container::Gguf)
      weight.tensor.shape = gguf_shape(weight.role, weight.tensor.shape, model.settings);
    const Encoding wanted =
        rules[i] ? wanted_for(weight, *rules[i], container) : Encoding{small_type(weight, recipe, container)};
    plan.tensors.push_back(plan_tensor(weight, wanted, plan, model.where));
  }
  if (model.vision) {
    model.vision = std::make_shared<const Vision>(in_container_form(*model.vision, container));
    plan_vision(*model.vision, plan);
  }
  model.weights.clear();
  plan.model = std::move(model);
  return plan;
}

}  // namespace lfm
