#include "lib/model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/ascii.h"
#include "formats/limits.h"

namespace lfm {
namespace {

using Kind = RopeScaling::Kind;
constexpr std::string_view kRopeKinds[] = {"default", "linear", "llama3", "yarn"};

/// The keys that every family spells alike.
std::vector<ConfigKey> keys_of(const Family& family) {
  std::vector<ConfigKey> keys = {{&Settings::vocabulary, {"vocab_size"}},
                                 {&Settings::hidden, {"hidden_size"}},
                                 {&Settings::layer_count, {"num_hidden_layers"}},
                                 {&Settings::context, {"max_position_embeddings"}},
                                 {&Settings::heads, {"num_attention_heads"}},
                                 {&Settings::kv_heads, {"num_key_value_heads"}},
                                 {&Settings::head_size, {"head_dim"}}};
  keys.insert(keys.end(), family.keys.begin(), family.keys.end());
  return keys;
}

bool is_inert(const Family& family, std::string_view key) {
  static constexpr std::string_view kInert[] = {"dtype",
                                                "torch_dtype",
                                                "use_cache",
                                                "initializer_range",
                                                "auto_map",
                                                "quantization_config",
                                                "id2label",
                                                "label2id",
                                                "problem_type",
                                                "return_dict",
                                                "chunk_size_feed_forward",
                                                "router_aux_loss_coef",
                                                "tokenizer_class",
                                                "transformers.js_config",
                                                "keys_to_ignore_at_inference",
                                                "gradient_checkpointing",
                                                "attn_implementation",
                                                "temperature",
                                                "top_k",
                                                "top_p",
                                                "do_sample",
                                                "max_length",
                                                "repetition_penalty",
                                                "model_name"};
  return std::ranges::count(kInert, key) > 0 || std::ranges::count(family.inert_keys, key) > 0 ||
         key.starts_with('_') || key.starts_with("output_") || key.starts_with("unsloth") ||
         key.ends_with("_token_id") || key.ends_with("_version") || key.ends_with("dropout");
}

template <class T>
bool holds(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean();
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return value.is_number() && std::abs(value.get<double>()) < 1e15 && std::fmod(value.get<double>(), 1) == 0;
  } else if constexpr (std::is_same_v<T, double>) {
    return value.is_number();
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string();
  } else {
    return value.is_array() && std::all_of(value.begin(), value.end(), holds<typename T::value_type>);
  }
}

/// Reads `name` into `field` of `settings`. False if it is absent.
bool read_field(ConfigReader& config, std::string_view name, SettingField field, Settings& settings) {
  return std::visit(
      [&]<class T>(T Settings::*member) {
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

void read_rope(ConfigReader& config, Model& model) {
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
  const auto only = [&](const std::string& key, double value) {
    if (config.get<double>(key).value_or(value) != value)
      config.refuse(key, fmt::format("is implemented only as {}", value));
  };
  only("partial_rotary_factor", 1);
  only(stem + "partial_rotary_factor", 1);
  if (scaling.kind != Kind::None) scaling.factor = required("factor");
  if (scaling.kind == Kind::Llama3 || scaling.kind == Kind::Yarn) {
    scaling.original_context =
        config.get<int64_t>(stem + "original_max_position_embeddings").value_or(model.settings.context);
  }
  if (scaling.kind == Kind::Llama3) {
    scaling.low_frequency_factor = required("low_freq_factor");
    scaling.high_frequency_factor = required("high_freq_factor");
  }
  if (scaling.kind == Kind::Yarn) {
    only(stem + "beta_fast", 32);
    only(stem + "beta_slow", 1);
  }
  if (object == nullptr || !object->is_object()) return;
  for (const auto& item : object->items()) {
    if (!item.value().is_null() && !config.was_read(stem + item.key())) {
      config.refuse(stem + item.key(), "is a rotary setting that is not implemented for this family");
    }
  }
}

const Family& find_family(ConfigReader& config, const std::string& where) {
  const std::optional<std::string> type = config.get<std::string>("model_type");
  if (!type) config.refuse("model_type", "is missing");
  const auto families = all_families();
  const auto family = std::ranges::find(families, *type, &Family::model_type);
  if (family == families.end()) throw unknown_family(where, *type, &Family::model_type);
  for (const std::string& name :
       config.get<std::vector<std::string>>("architectures").value_or(std::vector<std::string>())) {
    if (lowercase(name) == lowercase(family->class_name)) continue;
    throw Error(
        where, fmt::format("the architecture is {}, which does not generate text as {} does", name, family->class_name),
        "Use the checkpoint of the causal language model");
  }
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

const Json* ConfigReader::find(std::string_view key) {
  read_.emplace(key);
  const Json* value = &config_;
  for (size_t start = 0; start <= key.size();) {
    const size_t end = std::min(key.find('.', start), key.size());
    const auto found = value->find(std::string(key.substr(start, end - start)));
    if (found == value->end()) return nullptr;
    value = &*found;
    start = end + 1;
  }
  return value;
}

bool ConfigReader::is_null(std::string_view key) {
  const Json* value = find(key);
  return value != nullptr && value->is_null();
}

template <class T>
std::optional<T> ConfigReader::get(std::string_view key) {
  const Json* value = find(key);
  if (value == nullptr || value->is_null()) return std::nullopt;
  if (!holds<T>(*value)) refuse(key, fmt::format("is {:.60}, a value of the wrong kind", dump_json(*value)));
  return value->get<T>();
}
template std::optional<bool> ConfigReader::get(std::string_view);
template std::optional<int64_t> ConfigReader::get(std::string_view);
template std::optional<double> ConfigReader::get(std::string_view);
template std::optional<std::string> ConfigReader::get(std::string_view);
template std::optional<std::vector<int64_t>> ConfigReader::get(std::string_view);
template std::optional<std::vector<std::string>> ConfigReader::get(std::string_view);

void ConfigReader::refuse(std::string_view key, const std::string& problem) const {
  throw Error(where_, std::string(key) + " " + problem, "Compare the config with the model's original one");
}

void ConfigReader::report_conflict(std::string_view winner, std::string_view loser) {
  findings_.add("conflicting-keys", Severity::Warning, where_,
                fmt::format("{} and {} disagree, and {} wins, as it does in transformers", winner, loser, winner),
                "Delete the wrong one");
}

void read_config(const Json& json, const std::string& where, Model& model, Findings& findings) {
  ConfigReader config(json, where, findings);
  const Family& family = find_family(config, where);
  model.family = &family;
  Settings& settings = model.settings = family.defaults;
  for (const ConfigKey& key : keys_of(family)) read_key(config, key, model);
  if (settings.kv_heads == 0 || config.is_null("num_key_value_heads")) settings.kv_heads = settings.heads;
  if (settings.head_size == 0 && settings.heads > 0) settings.head_size = settings.hidden / settings.heads;
  if (settings.layer_count > limits::kLayers) config.refuse("num_hidden_layers", "is larger than any real model's");
  settings.layers.resize(settings.layer_count);
  if (family.read_config != nullptr) family.read_config(config, settings);

  findings.attempt("rope", [&] { read_rope(config, model); });
  for (const ConfigKey& echo : family.echoes) findings.attempt("ignored-key", [&] { check_echo(config, echo, model); });
  std::vector<FixedKey> fixed_keys = family.fixed_keys;
  fixed_keys.insert(fixed_keys.end(), {{"is_causal", "true"}, {"is_encoder_decoder", "false"}});
  for (const FixedKey& fixed : fixed_keys) {
    findings.attempt("unsupported-setting", [&] {
      const Json* value = config.find(fixed.name);
      if (value == nullptr || value->is_null() || dump_json(*value) == fixed.value) return;
      config.refuse(fixed.name, fmt::format("is {:.60}, and only {} is implemented", dump_json(*value), fixed.value));
    });
  }
  for (const auto& item : json.items()) {
    if (config.was_read(item.key()) || is_inert(family, item.key()) || item.value().is_null()) continue;
    findings.attempt("misplaced-key", [&] { refuse_misplaced(config, item.value(), item.key(), model); });
    findings.add("unknown-key", Severity::Warning, where,
                 fmt::format("{} is not a key of {} models and is ignored", item.key(), family.model_type),
                 "If custom code reads it, the result will differ from that code's");
  }
}

Json write_config(const Model& model) {
  const Family& family = *model.family;
  const Settings& settings = model.settings;
  // Going through the shortest decimal keeps 1e-05 from becoming 9.999999747378752e-06.
  const auto tidy = [](auto value) { return Json::parse(fmt::format("{}", value)); };
  const auto real = [&](float value) { return tidy(value).get<double>(); };
  Json config = {{"architectures", {family.class_name}}, {"model_type", family.model_type}};
  for (const ConfigKey& key : keys_of(family)) {
    Json& value = config[std::string(key.names.back())];
    value = std::visit([&](auto member) { return tidy(settings.*member); }, key.field);
    if (std::holds_alternative<float Settings::*>(key.field)) value = value.get<double>();
  }
  if (family.write_config != nullptr) family.write_config(settings, config);
  const RopeScaling& scaling = settings.rope_scaling;
  Json rope = {{"rope_type", kRopeKinds[static_cast<size_t>(scaling.kind)]}, {"rope_theta", real(settings.rope_theta)}};
  if (scaling.kind != Kind::None) rope["factor"] = real(scaling.factor);
  if (scaling.original_context > 0) rope["original_max_position_embeddings"] = scaling.original_context;
  if (scaling.kind == Kind::Llama3) {
    rope["low_freq_factor"] = real(scaling.low_frequency_factor);
    rope["high_freq_factor"] = real(scaling.high_frequency_factor);
  }
  // Both generations of keys: transformers 4 would silently take its default for a theta that it cannot find.
  config["rope_theta"] = rope["rope_theta"];
  config[scaling.kind == Kind::None ? "rope_parameters" : "rope_scaling"] = rope;
  return config;
}

}  // namespace lfm
