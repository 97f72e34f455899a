#include "lib/model/config_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace lfm {
namespace {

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

void ConfigReader::require_value(std::string_view key, const Json& only) {
  if (const Json* value = find(key); value != nullptr && !value->is_null() && *value != only)
    refuse(key, fmt::format("is {:.60}, and only {} is implemented", dump_json(*value), dump_json(only)));
}

void ConfigReader::report_unknown(std::string_view key, std::string_view owner) {
  findings_.add("unknown-key", Severity::Warning, where_,
                fmt::format("{} is not a key of {} and is ignored", key, owner),
                "If custom code reads it, the result will differ from that code's");
}

void ConfigReader::report_conflict(std::string_view winner, std::string_view loser) {
  findings_.add("conflicting-keys", Severity::Warning, where_,
                fmt::format("{} and {} disagree, and {} wins, as it does in transformers", winner, loser, winner),
                "Delete the wrong one");
}

bool is_inert_key(std::string_view key) {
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
  return std::ranges::contains(kInert, key) || key.starts_with('_') || key.starts_with("output_") ||
         key.starts_with("unsloth") || key.ends_with("_token_id") || key.ends_with("_version") ||
         key.ends_with("dropout");
}

double as_written(float value) { return std::stod(fmt::format("{}", value)); }

}  // namespace lfm
