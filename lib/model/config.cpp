#include "lib/model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/ascii.h"
#include "formats/limits.h"

namespace lfm {
namespace {

using Kind = RopeScaling::Kind;
constexpr std::string_view kRopeKinds[] = {"default", "linear", "llama3", "yarn"};

template <class T>
Json tidy(T value) {
  if constexpr (std::is_same_v<T, float>) return as_written(value);
  return value;
}

/// The keys that every family spells alike.
std::vector<ConfigKey> keys_of(const Family& family) {
  std::vector<ConfigKey> keys = {{&Settings::vocabulary, {"vocab_size"}},
                                 {&Settings::hidden, {"hidden_size"}},
                                 {&Settings::layer_count, {"num_hidden_layers"}},
                                 {&Settings::context, {"max_position_embeddings"}}};
  if (family.attends())
    keys.insert(keys.end(), {{&Settings::heads, {"num_attention_heads"}},
                             {&Settings::kv_heads, {"num_key_value_heads"}},
                             {&Settings::head_size, {"head_dim"}}});
  std::erase_if(keys,
                [&](const ConfigKey& key) { return std::ranges::contains(family.keys, key.field, &ConfigKey::field); });
  keys.append_range(family.keys);
  return keys;
}

/// Reads `name` into `field` of `settings`. False if it is absent.
bool read_field(ConfigReader& config, std::string_view name, SettingField field, Settings& settings) {
  return std::visit(
      [&]<class T>(T Settings::* member) {
        const auto value = config.get<std::conditional_t<std::is_same_v<T, float>, double, T>>(name);
        if constexpr (std::is_same_v<T, int64_t>) {
          if (value && (*value < 0 || *value > int64_t{1} << 40)) config.refuse(name, "is out of range");
        }
        if (value) settings.*member = static_cast<T>(*value);
        return value.has_value();
      },
      field);
}

/// Whether `name` is present with another value than `field` has.
bool disagrees(ConfigReader& config, std::string_view name, SettingField field, const Settings& settings) {
  Settings other = settings;
  return read_field(config, name, field, other) && to_string(other, field) != to_string(settings, field);
}

void read_key(ConfigReader& config, const ConfigKey& key, Model& model) {
  Origin origin{key.field, std::string(key.names.back()), true};
  for (const std::string_view name : key.names) {
    if (origin.defaulted && read_field(config, name, key.field, model.settings)) {
      origin = {key.field, std::string(name), false};
    } else if (key.field != SettingField(&Settings::dense_width) &&
               disagrees(config, name, key.field, model.settings)) {
      config.report_conflict(origin.key, name);  // Not for the width, which is checked against the tensors instead.
    }
    config.find(name);
  }
  model.origins.push_back(origin);
}

/// An echo that differs from a default says that the config was meant for other code, so neither can be trusted.
void check_echo(ConfigReader& config, const ConfigKey& echo, const Model& model) {
  const Origin& origin = model.origin_of(echo.field);
  for (const std::string_view name : echo.names) {
    if (!disagrees(config, name, echo.field, model.settings)) continue;
    if (!origin.defaulted) {
      config.report_conflict(origin.key, name);
      continue;
    }
    config.refuse(name, fmt::format("is not read by transformers, which would take {} for the absent {}",
                                    to_string(model.settings, echo.field), origin.key));
  }
}

void refuse_unread(ConfigReader& config, const std::string& name) {
  const Json* object = config.find(name);
  if (object == nullptr || object->is_null()) return;
  if (!object->is_object()) config.refuse(name, "is not an object");
  for (const auto& item : object->items()) {
    const std::string key = name + "." + item.key();
    if (!item.value().is_null() && !config.was_read(key))
      config.refuse(key, "is a rotary setting that is not implemented for this family");
  }
}

/// For a switch that is on unless it is stated, and whose other position is not implemented.
void refuse_null(ConfigReader& config, const std::string& key) {
  if (config.is_null(key))
    config.refuse(key, "is null, which transformers takes as false, and only true is implemented");
}

void set_rotary_share(ConfigReader& config, const std::string& key, double share, Model& model) {
  Settings& settings = model.settings;
  const PartialRope effect = model.family->partial_rope;
  if (share == 1) return;
  if (effect == PartialRope::Refused) config.refuse(key, "is implemented only as 1");
  if (!(share > 0 && share < 1)) config.refuse(key, "is out of range");
  const auto turned = static_cast<int64_t>(share * settings.head_size);
  if (effect == PartialRope::LeavesPairsStill) {
    settings.still_pairs = settings.head_size / 2 - turned / 2;
    return;
  }
  if (turned == 0 || turned % 2 != 0) config.refuse(key, "does not give a whole number of pairs");
  settings.unpaired_values = settings.head_size - turned;
}

/// For a family whose `rope_parameters` has an object for each kind of attention.
void read_rope_by_kind(ConfigReader& config, Model& model) {
  const Json* parameters = config.find("rope_parameters");
  const bool stated = parameters != nullptr && !parameters->is_null();
  for (const bool windowed : {false, true}) {
    const std::string name = windowed ? "rope_parameters.sliding_attention" : "rope_parameters.full_attention";
    const std::string theta = name + ".rope_theta", share = name + ".partial_rotary_factor";
    read_key(config, {windowed ? &Settings::window_rope_theta : &Settings::rope_theta, {theta}}, model);
    if (stated && model.origins.back().defaulted && (!windowed || model.settings.has_window()))
      config.refuse(theta, "is missing");
    const std::string type = config.get<std::string>(name + ".rope_type").value_or("default");
    if (type != "default" && type != "proportional")
      config.refuse(name, "has the type " + type + ", which is not implemented");
    const double value =
        config.get<double>(share).value_or(stated || windowed ? 1 : model.family->default_rotary_share);
    if (windowed && value != 1) config.refuse(share, "is implemented only as 1");
    set_rotary_share(config, share, value, model);
    refuse_unread(config, name);
  }
  refuse_unread(config, "rope_parameters");
  for (const char* key : {"rope_scaling", "rope_theta", "partial_rotary_factor"}) {
    if (config.find(key) != nullptr && !config.is_null(key))
      config.refuse(key, "does not say which kind of attention it is for");
  }
}

void read_rope(ConfigReader& config, Model& model) {
  if (model.family->defaults.window > 0) return read_rope_by_kind(config, model);
  const Json* scaling_object = config.find("rope_scaling");
  const Json* parameters = config.find("rope_parameters");
  const bool legacy = scaling_object != nullptr && !scaling_object->empty();
  const Json* object = legacy ? scaling_object : parameters;
  const std::string name = legacy ? "rope_scaling" : "rope_parameters", stem = name + ".";
  if (object != nullptr && !object->is_null() && !object->is_object()) config.refuse(name, "is not an object");

  const std::string nested_theta = stem + "rope_theta";
  read_key(config, {&Settings::rope_theta, {nested_theta, "rope_theta"}}, model);
  check_echo(config, {&Settings::rope_theta, {"theta", "rope_parameters.rope_theta", "rotary_emb_base", "rope_base"}},
             model);

  const std::string fallback = config.get<std::string>(stem + "type").value_or("default");
  const std::string type = config.get<std::string>(stem + "rope_type").value_or(fallback);
  const auto* kind = std::ranges::find(kRopeKinds, type);
  if (kind == std::end(kRopeKinds)) config.refuse(name, "has the type " + type + ", which is not implemented");
  RopeScaling& scaling = model.settings.rope_scaling;
  scaling.kind = static_cast<Kind>(kind - std::begin(kRopeKinds));
  const auto required = [&](const char* key) {
    const std::optional<double> value = config.get<double>(stem + key);
    if (!value || !(*value > 0 && *value < 1e9)) config.refuse(stem + key, "must be a positive number");
    return static_cast<float>(*value);
  };

  const double outer_share =
      config.get<double>("partial_rotary_factor")
          .value_or(config.is_null("partial_rotary_factor") ? 1 : model.family->default_rotary_share);
  set_rotary_share(config, "partial_rotary_factor",
                   config.get<double>(stem + "partial_rotary_factor").value_or(outer_share), model);
  if (std::vector<int64_t>& sections = model.settings.rope_sections; !sections.empty()) {
    config.find(stem + "mrope_interleaved");
    sections = config.get<std::vector<int64_t>>(stem + "mrope_section").value_or(sections);
    if (sections.size() != 3 || std::ranges::min(sections) < 0 || std::ranges::max(sections) > limits::kDimension)
      config.refuse(stem + "mrope_section", "is not a list of three sizes");
  }
  if (scaling.kind != Kind::None) scaling.factor = required("factor");
  if (scaling.kind == Kind::Llama3 || scaling.kind == Kind::Yarn) {
    const std::string key = "original_max_position_embeddings";
    const std::optional<int64_t> outer = config.get<int64_t>(key), inner = config.get<int64_t>(stem + key);
    if (outer && inner && outer != inner) config.report_conflict(key, stem + key);
    scaling.original_context = outer.value_or(inner.value_or(model.settings.context));
  }
  if (scaling.kind == Kind::Llama3) {
    scaling.low_frequency_factor = required("low_freq_factor");
    scaling.high_frequency_factor = required("high_freq_factor");
    if (scaling.high_frequency_factor < scaling.low_frequency_factor)
      config.refuse(stem + "high_freq_factor", "is below low_freq_factor");
  }
  if (scaling.kind == Kind::Yarn) {
    config.require_value(stem + "beta_fast", 32);
    config.require_value(stem + "beta_slow", 1);
    config.require_value(stem + "truncate", true);
    refuse_null(config, stem + "truncate");
  }
  refuse_unread(config, name);
}

void write_rope(const Settings& settings, const Family& family, Json& config) {
  const RopeScaling& scaling = settings.rope_scaling;
  Json rope = {{"rope_type", kRopeKinds[std::to_underlying(scaling.kind)]}, {"rope_theta", tidy(settings.rope_theta)}};
  if (family.partial_rope != PartialRope::Refused) {
    const int64_t turned = settings.rotary_size() - 2 * settings.still_pairs;
    double share = static_cast<double>(turned) / settings.head_size;
    if (static_cast<int64_t>(share * settings.head_size) < turned) share = std::nextafter(share, 1.0);
    rope["partial_rotary_factor"] = share;
  }
  if (family.defaults.window > 0) {
    const Json windowed = {{"rope_type", "default"}, {"rope_theta", tidy(settings.window_rope_theta)}};
    rope["rope_type"] = "proportional";
    config["rope_parameters"] = {{"full_attention", rope}, {"sliding_attention", windowed}};
    return;
  }
  if (!settings.rope_sections.empty())
    rope.update({{"mrope_section", settings.rope_sections}, {"mrope_interleaved", true}});
  if (scaling.kind != Kind::None) rope["factor"] = tidy(scaling.factor);
  if (scaling.original_context > 0) rope["original_max_position_embeddings"] = scaling.original_context;
  if (scaling.kind == Kind::Llama3) {
    rope["low_freq_factor"] = tidy(scaling.low_frequency_factor);
    rope["high_freq_factor"] = tidy(scaling.high_frequency_factor);
  }
  // Both generations of keys: transformers 4 would silently take its default for a theta that it cannot find.
  config["rope_theta"] = rope["rope_theta"];
  config[scaling.kind == Kind::None ? "rope_parameters" : "rope_scaling"] = rope;
}

/// Encoders, drafts and classifiers borrow the `model_type` of a model that writes text.
void require_class(ConfigReader& config, const Family& family, const std::string& where) {
  const std::vector<std::string> names =
      config.get<std::vector<std::string>>("architectures").value_or(std::vector<std::string>());
  for (const std::string& name : names) {
    if (lowercase(name) == lowercase(family.class_name) || std::ranges::contains(family.other_classes, name) ||
        std::ranges::contains(family.wrappers, name, &Wrapper::class_name))
      continue;
    throw Error(where,
                fmt::format("the architecture is {}, which does not generate text as {} does", name, family.class_name),
                "Use the checkpoint of the causal language model");
  }
}

const Family& read_family(ConfigReader& config, const std::string& where, Purpose purpose = Purpose::Text) {
  const std::optional<std::string> type = config.get<std::string>("model_type");
  if (!type) config.refuse("model_type", "is missing");
  const Family* family = find_family(*type, &Family::model_type, purpose);
  if (family == nullptr) throw unknown_family(where, *type, &Family::model_type);
  require_class(config, *family, where);
  return *family;
}

/// A key that was defaulted must not turn up inside an object that we do not know.
void refuse_misplaced(const ConfigReader& config, const Json& value, const std::string& path, const Model& model) {
  if (!value.is_object()) return;
  for (const auto& item : value.items()) {
    for (const Origin& origin : model.origins) {
      if (origin.defaulted && origin.key == item.key())
        config.refuse(path + "." + item.key(), "stands where transformers does not read it");
    }
    refuse_misplaced(config, item.value(), path + "." + item.key(), model);
  }
}

}  // namespace

Json language_config(const Json& json, const std::string& where) {
  Findings unused;
  ConfigReader config(json, where, unused);
  if (!json.contains("model_type") && json.contains("ssm_cfg")) return config_from_mamba_ssm(json, config);
  const Family& family = read_family(config, where);
  if (config.get<std::string>("model_type") == family.model_type) return json;
  const char* name = json.contains("lfm") ? "lfm" : "text_config";
  if (!json.value(name, Json()).is_object()) config.refuse(name, "is missing");
  const std::string type_key = std::string(name) + ".model_type";
  if (const auto type = config.get<std::string>(type_key); type && find_family(*type, &Family::model_type) != &family)
    config.refuse(type_key, fmt::format("is {}, and only {} is implemented", *type, family.model_type));
  Json inner = json[name];
  inner["architectures"] = {family.class_name};
  inner["model_type"] = family.model_type;
  for (const char* key :
       {"dtype", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings"}) {
    // A stored head is used in any case, so either level may declare the tie.
    if (json.contains(key) && (inner.value(key, Json()).is_null() || json[key] == true)) inner[key] = json[key];
  }
  return inner;
}

bool read_layer_types(ConfigReader& config, std::string_view other_name, Mixer other, Settings& settings) {
  const auto types = config.get<std::vector<std::string>>("layer_types");
  if (!types) return false;
  if (std::ssize(*types) != settings.layer_count)
    config.refuse("layer_types",
                  fmt::format("lists {} layers, but the model has {}", types->size(), settings.layer_count));
  for (int64_t i = 0; i < settings.layer_count; ++i) {
    const std::string& type = (*types)[i];
    LayerKind& layer = settings.layers[i];
    layer.windowed = type == "sliding_attention" && settings.window_rope_theta > 0;
    layer.mixer = type == other_name ? other : Mixer::Attention;
    if (type != other_name && type != "full_attention" && !layer.windowed)
      config.refuse("layer_types", "has the unknown kind " + type);
  }
  return true;
}

void write_layer_types(const Settings& settings, std::string_view other_name, Json& config) {
  for (const LayerKind& layer : settings.layers) {
    config["layer_types"].push_back(layer.mixer != Mixer::Attention ? other_name
                                    : layer.windowed                ? "sliding_attention"
                                                                    : "full_attention");
  }
}

void read_config(const Json& json, const std::string& where, Purpose purpose, Model& model, Findings& findings) {
  ConfigReader config(json, where, findings);
  const Family& family = read_family(config, where, purpose);
  model.family = &family;
  Settings& settings = model.settings = family.defaults;
  for (const ConfigKey& key : keys_of(family)) read_key(config, key, model);
  if (settings.kv_heads == 0 || config.is_null("num_key_value_heads")) settings.kv_heads = settings.heads;
  if (settings.head_size == 0 && settings.heads > 0) settings.head_size = settings.hidden / settings.heads;
  if (settings.layer_count > limits::kLayers) config.refuse("num_hidden_layers", "is larger than any real model's");
  settings.layers.resize(settings.layer_count);
  if (family.read_config != nullptr) family.read_config(config, settings);
  model.pairs_adjacent = !settings.rope_halves;
  if (purpose == Purpose::Draft)
    model.origins.push_back({&Settings::target_count, "the length of target_layer_ids", false});

  if (family.attends()) findings.attempt("rope", [&] { read_rope(config, model); });
  for (const ConfigKey& echo : family.echoes) findings.attempt("ignored-key", [&] { check_echo(config, echo, model); });
  std::vector<FixedKey> fixed_keys = family.fixed_keys;
  fixed_keys.push_back({"is_encoder_decoder", "false"});
  if (purpose == Purpose::Text) fixed_keys.push_back({"is_causal", "true"});
  if (purpose == Purpose::Text) findings.attempt("unsupported-setting", [&] { refuse_null(config, "is_causal"); });
  for (const FixedKey& fixed : fixed_keys) {
    findings.attempt("unsupported-setting", [&] { config.require_value(fixed.name, Json::parse(fixed.value)); });
  }
  for (const auto& item : json.items()) {
    const bool is_inert = is_inert_key(item.key()) || std::ranges::contains(family.inert_keys, item.key());
    if (config.was_read(item.key()) || is_inert || item.value().is_null()) continue;
    findings.attempt("misplaced-key", [&] { refuse_misplaced(config, item.value(), item.key(), model); });
    config.report_unknown(item.key(), fmt::format("{} models", family.model_type));
  }
}

void check_wrapper_keys(const Json& wrapper, const Json& inner, const std::string& where, const Model& model,
                        Findings& findings) {
  ConfigReader config(wrapper, where, findings);
  const auto differs = [&](const std::string& key) {
    const Json* value = config.find(key);
    return value != nullptr && !value->empty() && *value != inner.value(key, Json());
  };
  const auto refuse = [&](const std::string& key) {
    findings.add("misplaced-key", Severity::Error, where,
                 key + " stands beside the language model's config, where transformers does not read it",
                 "Move it into text_config, or delete it");
  };
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (differs(key)) refuse(key);
  }
  for (const Origin& origin : model.origins) {
    const std::string key = origin.key.substr(origin.key.rfind('.') + 1);
    // Either level may declare the tie.
    if (key == "tie_word_embeddings" || !differs(key) || !disagrees(config, key, origin.field, model.settings))
      continue;
    origin.defaulted ? refuse(key)
                     : config.report_conflict("the language model's " + origin.key, "the wrapper's " + key);
  }
}

std::string dump_config(const Json& config) {
  Json marked = config;
  const std::function<void(Json&)> mark = [&](Json& value) {
    if (value.is_structured()) std::for_each(value.begin(), value.end(), mark);
    if (value.is_number_float() && std::isinf(value.get<double>())) value = value > 0 ? "\1Infinity" : "\1-Infinity";
  };
  mark(marked);
  std::string text = dump_json(marked, 2) + "\n";
  for (const std::string_view word : {"Infinity", "-Infinity"}) {
    const std::string quoted = fmt::format(R"("\u0001{}")", word);
    for (size_t at = 0; (at = text.find(quoted, at)) != std::string::npos;) text.replace(at, quoted.size(), word);
  }
  return text;
}

Json write_config(const Model& model) {
  const Family& family = *model.family;
  const Settings& settings = model.settings;
  Json config = {{"architectures", {family.class_name}}, {"model_type", family.model_type}};
  for (const ConfigKey& key : keys_of(family))
    config[std::string(key.names.back())] = std::visit([&](auto member) { return tidy(settings.*member); }, key.field);
  if (family.write_config != nullptr) family.write_config(settings, config);
  if (family.attends()) write_rope(settings, family, config);
  return config;
}

}  // namespace lfm
