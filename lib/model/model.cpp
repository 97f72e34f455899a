#include "lib/model/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/limits.h"
#include "lib/model/binding.h"
#include "lib/model/causal.h"
#include "lib/model/config.h"
#include "lib/model/embedder.h"
#include "lib/model/gguf_settings.h"
#include "lib/model/language_model.h"
#include "lib/model/rescale.h"
#include "lib/model/vision_settings.h"

namespace lfm {
namespace {

void check_ranges(const Model& model) {
  const Settings& settings = model.settings;
  const auto require = [&](bool holds, SettingField field, std::string_view rule) {
    if (!holds)
      throw Error(model.where, fmt::format("{}, but it must be {}", model.explain(field), rule), "Correct the setting");
  };
  const auto size = [&](int64_t Settings::* field, int64_t least, int64_t most) {
    require(settings.*field >= least && settings.*field <= most, field, fmt::format("from {} to {}", least, most));
  };
  size(&Settings::layer_count, 1, limits::kLayers);
  size(&Settings::context, 1, int64_t{1} << 31);
  for (const auto field : {&Settings::vocabulary, &Settings::hidden}) size(field, 1, limits::kDimension);
  require(settings.norm_epsilon >= 0 && settings.norm_epsilon < 1, &Settings::norm_epsilon, "from 0 to 1");
  const auto theta = [&](float Settings::* field) {
    require(settings.*field > 1 && std::isfinite(settings.*field), field, "finite and above 1");
  };
  if (model.family->attends()) {
    for (const auto field : {&Settings::heads, &Settings::kv_heads, &Settings::head_size})
      size(field, 1, limits::kDimension);
    require(settings.heads % settings.kv_heads == 0, &Settings::kv_heads, "a divisor of the number of heads");
    require(settings.head_size % 2 == 0, &Settings::head_size, "even");
    theta(&Settings::rope_theta);
  }
  if (settings.has_window()) {
    size(&Settings::window, 1, limits::kDimension);
    if (!model.family->uniform_window) theta(&Settings::window_rope_theta);
  }
  if (model.family->other_mixer) size(&Settings::conv_taps, settings.has(*model.family->other_mixer) ? 2 : 0, 1024);
  if (model.family->defaults.state_heads > 0) {
    for (const auto field :
         {&Settings::state_heads, &Settings::state_groups, &Settings::state_size, &Settings::state_head_size})
      size(field, 1, limits::kStateDimension);
    require(settings.state_heads % settings.state_groups == 0, &Settings::state_groups,
            "a divisor of the number of heads");
  }
  if (settings.has(Mixer::OuterConv) && settings.heads * settings.head_size != settings.hidden)
    require(false, &Settings::heads, "such that the heads add up to the hidden size");
  if (!(settings.logit_cap >= 0 && settings.logit_cap < 1e9)) require(false, &Settings::logit_cap, "from 0 to 1e9");
  // No side is known for the odd tap of a centred convolution.
  if (settings.bidirectional) require(settings.conv_taps % 2 == 1, &Settings::conv_taps, "odd in an encoder");
  if (settings.projection_width != 0) size(&Settings::projection_width, 1, limits::kDimension);
  if (model.family->purpose == Purpose::Draft) {
    size(&Settings::target_count, 1, limits::kLayers);
    size(&Settings::mask_token, 0, settings.vocabulary - 1);
    for (const auto field : {&Settings::draft_block, &Settings::markov_rank}) size(field, 1, limits::kDimension);
  }
  if (settings.has(FeedForward::Dense)) size(&Settings::dense_width, 1, limits::kDimension);
  if (settings.has(FeedForward::Routed)) {
    size(&Settings::experts, 1, limits::kExperts);
    size(&Settings::experts_used, 1, settings.experts);
    size(&Settings::expert_width, 1, limits::kDimension);
    if (model.family->defaults.shared_width > 0) size(&Settings::shared_width, 1, limits::kDimension);
    if (!std::isfinite(settings.routed_scale)) require(false, &Settings::routed_scale, "finite");
  }
}

Json load_config(const Checkpoint& checkpoint, const std::string& where) {
  if (const std::optional<std::string> text = checkpoint.asset("config.json")) return parse_json_object(*text, where);
  throw Error(checkpoint.where, "there is no config.json", "Put the model's config.json beside its weights");
}

void add_tower(const Checkpoint& checkpoint, const Wrapper& wrapper, Model& model, Findings& findings) {
  model.vision = std::make_shared<const Vision>(describe_vision(checkpoint, wrapper, model.settings.hidden, findings));
}

void add_tower_if_sound(const Checkpoint& checkpoint, const Wrapper& wrapper, Model& model, Findings& findings) {
  Findings own;
  own.attempt("settings", [&] { add_tower(checkpoint, wrapper, model, own); });
  const Finding* error = own.first_error();
  if (error == nullptr) return;
  model.vision.reset();
  findings.add(error->id, Severity::Warning, error->where, "the vision tower cannot be used: " + error->cause,
               error->fix);
}

std::optional<Model> describe(const Checkpoint& checkpoint, bool needs_tower, Findings& findings) {
  Model model{.where = checkpoint.where};
  Findings own;
  own.attempt("settings", [&] {
    if (!projector_type(checkpoint.metadata).empty()) {
      throw Error(checkpoint.where, "this is an mmproj file, and holds no language model",
                  "Give the model's own GGUF, which takes this file along");
    }
    const Purpose purpose = read_purpose(checkpoint, model.why_no_text);
    Json config;
    bool is_wrapped = false;
    const Wrapper* sighted = nullptr;
    if (checkpoint.container == Container::Gguf) {
      read_gguf_settings(checkpoint, purpose, model, own);
    } else {
      const std::string where = checkpoint.where + "/config.json";
      const Json whole = load_config(checkpoint, where);
      config = purpose == Purpose::Text ? language_config(whole, where) : whole;
      is_wrapped = config.value("model_type", Json()) != whole.value("model_type", Json());
      read_config(config, where, purpose, model, own);
      if (purpose == Purpose::Encoder) read_embedder_files(checkpoint, model);
      if (is_wrapped) {
        check_wrapper_keys(whole, config, where, model, own);
        sighted = find_vision_wrapper(whole.value("model_type", ""), false);
      }
    }
    check_ranges(model);
    if (sighted != nullptr) (needs_tower ? add_tower : add_tower_if_sound)(checkpoint, *sighted, model, own);
    bind_weights(checkpoint, config, is_wrapped, model, own);
    model.calibration =
        without_bom((checkpoint.container == Container::Gguf ? checkpoint.metadata.string(kCalibrationKey)
                                                             : checkpoint.asset(kCalibrationAsset))
                        .value_or(""));
    if (!own.first_error()) read_calibration(model, model.calibration);
  });
  findings.all.append_range(own.all);
  return own.first_error() ? std::nullopt : std::optional(std::move(model));
}

}  // namespace

const Tensor* Model::find(Role role, int layer) const {
  for (auto weight = std::ranges::lower_bound(weights, layer, {}, &Weight::layer);
       weight != weights.end() && weight->layer == layer; ++weight) {
    if (weight->role == role) return &weight->tensor;
  }
  return nullptr;
}

const Origin& Model::origin_of(SettingField field) const {
  const auto found = std::ranges::find(origins, field, &Origin::field);
  if (found == origins.end()) throw std::logic_error("a setting has no origin");
  return *found;
}

std::string Model::explain(SettingField field) const {
  const Origin& origin = origin_of(field);
  return fmt::format("{} {} {}", origin.key, origin.defaulted ? "is absent and taken as" : "gives",
                     to_string(settings, field));
}

void require_text_model(const Model& model, std::string_view consequence, const std::string& fix) {
  if (!model.why_no_text.empty())
    throw Error(model.where, fmt::format("{}, and {}", model.why_no_text, consequence), fix);
}

std::optional<Model> describe_model(const Checkpoint& checkpoint, Findings& findings) {
  return describe(checkpoint, true, findings);
}

Model describe_language_model(const Checkpoint& checkpoint, Findings& findings) {
  std::optional<Model> model = describe(checkpoint, false, findings);
  findings.throw_first_error();
  return std::move(*model);
}

Model describe_model(const Checkpoint& checkpoint) {
  Findings findings;
  std::optional<Model> model = describe_model(checkpoint, findings);
  findings.throw_first_error();
  return std::move(*model);
}

Vocabulary load_vocabulary(const Checkpoint& checkpoint) {
  return checkpoint.container == Container::Gguf ? vocabulary_from_gguf(checkpoint.metadata)
                                                 : vocabulary_from_files(checkpoint.asset, checkpoint.where);
}

Error unknown_family(const std::string& where, const std::string& name, std::string_view Family::* key) {
  std::vector<std::string_view> known;
  for (const Family& family : all_families()) {
    if (family.purpose != Purpose::Text || (family.*key).empty()) continue;
    if (!std::ranges::contains(known, family.*key)) known.push_back(family.*key);
    for (const Wrapper& wrapper : family.wrappers) {
      if (key == &Family::model_type) known.push_back(wrapper.model_type);
    }
  }
  return {where, fmt::format("the family {} is not one of {}", name, fmt::join(known, ", ")),
          "Only `inspect` and `diff` work on other families"};
}

}  // namespace lfm
