#include "lib/edit/values.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/error.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

template <class T>
std::optional<T> scalar_from(const Json& json) {
  if constexpr (std::is_same_v<T, std::string>) {
    if (json.is_string()) return json.get<T>();
  } else if constexpr (std::is_same_v<T, bool>) {
    if (json.is_boolean()) return json.get<T>();
  } else if constexpr (std::is_floating_point_v<T>) {
    if (json.is_number() && std::abs(json.get<double>()) <= std::numeric_limits<T>::max()) return json.get<T>();
  } else if (json.is_number_unsigned() ? std::in_range<T>(json.get<uint64_t>())
                                       : json.is_number_integer() && std::in_range<T>(json.get<int64_t>())) {
    return json.get<T>();
  }
  return std::nullopt;
}

/// Sets `value` if `type` names T or an array of it, and `json` fits.
template <class T>
void convert_as(const std::string& type, const Json& json, std::optional<GgufValue>& value) {
  const std::string name = type_name(GgufValue(std::in_place_type<T>));
  if (type == name) {
    if (std::optional<T> scalar = scalar_from<T>(json)) value.emplace(std::in_place_type<T>, *std::move(scalar));
  } else if (type == name + "[]" && json.is_array()) {
    std::vector<T> items;
    for (const Json& item : json) {
      std::optional<T> scalar = scalar_from<T>(item);
      if (!scalar) return;
      items.push_back(*std::move(scalar));
    }
    value.emplace(GgufArray(std::move(items)));
  }
}

template <class... Types>
std::optional<GgufValue> convert_as_one_of(const std::string& type, const Json& json) {
  std::optional<GgufValue> value;
  (convert_as<Types>(type, json, value), ...);
  return value;
}

std::string type_like(const Json& json) {
  if (json.is_boolean()) return "bool";
  if (json.is_number_float()) return "f32";
  if (json.is_number()) return json.is_number_unsigned() ? "u32" : "i32";
  if (!json.is_array() || json.empty() || json.front().is_array()) return "string";
  if (std::any_of(json.begin(), json.end(), [](const Json& item) { return item.is_number_float(); })) return "f32[]";
  return json.front().is_number() ? "i32[]" : type_like(json.front()) + "[]";
}

/// llama.cpp refuses a key of the wrong type, and "10000" or "2" does not show that it is a float or a name.
std::string type_for_new_key(const std::string& key, const Json& json) {
  constexpr std::pair<const char*, const char*> kEndings[] = {
      {"freq_base", "f32"},  {"epsilon", "f32"},      {"factor", "f32"},       {"_scale", "f32"},
      {".temp", "f32"},      {".top_p", "f32"},       {".min_p", "f32"},       {".penalty_repeat", "f32"},
      {".top_k", "i32"},     {"_token_id", "u32"},    {"_bos_token", "bool"},  {"_eos_token", "bool"},
      {"name", "string"},    {".version", "string"},  {".license", "string"},  {".description", "string"},
      {".author", "string"}, {".finetune", "string"}, {"_template", "string"}, {".size_label", "string"}};
  for (const auto& [ending, type] : kEndings) {
    if (key.ends_with(ending)) return type;
  }
  return type_like(json);
}

Json token_id(const std::string& text, const Json& json, const GgufMetadata& metadata) {
  const std::vector<std::string>* tokens = metadata.strings("tokenizer.ggml.tokens");
  if (tokens == nullptr) return json;
  const size_t id = json.is_number_unsigned() ? json.get<size_t>() : std::ranges::find(*tokens, text) - tokens->begin();
  if (id < tokens->size()) return id;
  throw Error(metadata.where(),
              fmt::format("there is no token {} among the {} of the vocabulary", text, tokens->size()),
              "Give a token's id or its exact text");
}

}  // namespace

GgufMetadata::Entry parse_assignment(const std::string& assignment, const GgufMetadata& metadata) {
  const size_t equals = assignment.find('='), colon = std::min(assignment.find(':'), equals);
  if (equals == std::string::npos || colon == 0 || unicode::find_invalid(assignment) != std::string::npos)
    throw Error("--set", fmt::format("'{}' is not KEY=VALUE in UTF-8", assignment), "Write it as in general.name=Mine");
  const std::string key = assignment.substr(0, colon), text = assignment.substr(equals + 1);
  Json json = Json::parse(text, nullptr, false);
  if (key.starts_with("tokenizer.") && key.ends_with("_token_id")) json = token_id(text, json, metadata);
  const GgufValue* old = metadata.find(key);
  if (old == nullptr && key.find_first_of(" \t") != std::string::npos)
    throw Error("--set", fmt::format("the key '{}' has a blank in it", key), "Write it as in general.name=Mine");
  const std::string type = colon < equals   ? assignment.substr(colon + 1, equals - colon - 1)
                           : old != nullptr ? type_name(*old)
                                            : type_for_new_key(key, json);
  if (type == "string") return {key, text};
  std::optional<GgufValue> value = convert_as_one_of<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, uint64_t,
                                                     int64_t, float, double, bool, std::string>(type, json);
  if (value) return {key, *std::move(value)};
  throw Error(metadata.where(), fmt::format("'{}' is not a value of type {} for {}", text, type, key),
              "Correct it, or give a type such as u32, f32, bool, string or i32[] as KEY:TYPE=VALUE");
}

}  // namespace lfm
