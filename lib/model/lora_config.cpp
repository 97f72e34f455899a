#include "lib/model/lora_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/core.h>
#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/model/config_reader.h"

namespace lfm {
namespace {

/// Options that steer training alone, or whose effect the stored tensors show.
constexpr std::string_view kInert[] = {"auto_mapping",   "base_model_name_or_path", "bias",         "eva_config",
                                       "inference_mode", "layers_pattern",          "lora_dropout", "megatron_core",
                                       "peft_version",   "qalora_group_size",       "revision",     "runtime_config",
                                       "task_type"};
/// The others, such as PiSSA, also change the base's weights.
constexpr std::string_view kPlainStarts[] = {"true", "false", "null", R"("gaussian")", R"("eva")", R"("orthogonal")"};

bool ends_with_module(const std::string& name, const std::string& ending) {
  return name == ending || name.ends_with("." + ending);
}

/// Null if `pattern` is not valid. It must match a whole name.
std::shared_ptr<pcre2_code> compile(const std::string& pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  return {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                        PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr),
          pcre2_code_free};
}

bool matches(const pcre2_code& pattern, const std::string& name) {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  return pcre2_match(&pattern, reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, match.get(), nullptr) >= 0;
}

}  // namespace

LoraConfig::LoraConfig(const Json& config, const std::string& where) {
  Findings unused;
  ConfigReader reader(config, where, unused);
  const auto refuse = [&](const std::string& key, const Json& value) {
    throw Error(where, fmt::format("{} is {:.60}, which lfmtool does not merge", key, dump_json(value)),
                "Merge the adapter with PEFT's merge_and_unload, then convert the result");
  };
  if (const std::string type = reader.get<std::string>("peft_type").value_or("LORA"); type != "LORA")
    refuse("peft_type", type);
  if (const Json* start = reader.find("init_lora_weights");
      start != nullptr && !std::ranges::contains(kPlainStarts, dump_json(*start))) {
    refuse("init_lora_weights", *start);
  }

  const auto patterned = [&](const char* key, const char* pattern_key) {
    Patterned result{reader.get<double>(key).value_or(8)};
    const Json* patterns = reader.find(pattern_key);
    if (patterns == nullptr || patterns->is_null()) return result;
    for (const auto& item : patterns->items()) {
      auto& exception = result.exceptions.emplace_back(compile(R"((.*\.)?()" + item.key() + ")"), 0);
      if (exception.first == nullptr || !patterns->is_object() || !item.value().is_number())
        reader.refuse(pattern_key, "does not map regular expressions to numbers at " + item.key());
      exception.second = item.value().get<double>();
    }
    return result;
  };
  rank_ = patterned("r", "rank_pattern");
  alpha_ = patterned("lora_alpha", "alpha_pattern");
  rank_stabilized_ = reader.get<bool>("use_rslora").value_or(false);
  keeps_head_tied_ = reader.get<bool>("ensure_weight_tying").value_or(false);
  uses_dora_ = reader.get<bool>("use_dora").value_or(false);

  const auto listed = [&](const char* key) {
    return Selection{nullptr, reader.get<std::vector<std::string>>(key).value_or(std::vector<std::string>())};
  };
  const auto selected = [&](const char* key) {
    const Json* value = reader.find(key);
    if (value == nullptr || !value->is_string()) return listed(key);
    if (*value == "all-linear") return Selection();
    Selection selection{compile(value->get<std::string>()), {}};
    if (selection.empty()) reader.refuse(key, "is not a regular expression");
    return selection;
  };
  saved_ = listed("modules_to_save");
  parameters_ = listed("target_parameters");
  targets_ = selected("target_modules");
  excluded_ = selected("exclude_modules");
  const char* layers_key = "layers_to_transform";
  const Json* layers = reader.find(layers_key);
  layers_ = layers != nullptr && layers->is_number() ? std::vector{reader.get<int64_t>(layers_key).value()}
                                                     : reader.get<std::vector<int64_t>>(layers_key).value_or(layers_);

  const char* tokens_key = "trainable_token_indices";
  if (const Json* tokens = reader.find(tokens_key); tokens != nullptr && !tokens->is_null()) {
    const Json by_module = tokens->is_object() ? *tokens : Json{{"embed_tokens", *tokens}};
    for (const auto& item : by_module.items()) {
      const Json one = {{tokens_key, item.value()}};
      tokens_[item.key()] =
          ConfigReader(one, where, unused).get<std::vector<int64_t>>(tokens_key).value_or(std::vector<int64_t>());
    }
  }
  // PEFT gains variants often, so an option that is switched on and unknown is taken to be one.
  for (const auto& item : config.items()) {
    const bool off = item.value().empty() || item.value() == false;
    const bool known = reader.was_read(item.key()) || std::ranges::contains(kInert, item.key());
    if (!off && !known && !item.key().starts_with("unsloth")) refuse(item.key(), item.value());
  }
}

bool LoraConfig::Selection::holds(const std::string& module) const {
  if (pattern != nullptr) return matches(*pattern, module);
  return std::ranges::any_of(endings, [&](const std::string& ending) { return ends_with_module(module, ending); });
}

double LoraConfig::Patterned::of(const std::string& target) const {
  for (const auto& [pattern, value] : exceptions) {
    if (matches(*pattern, target)) return value;
  }
  return usual;
}

int64_t LoraConfig::rank(const std::string& target) const {
  return std::llround(std::clamp(rank_.of(target), 0.0, 1e9));
}

float LoraConfig::scale(const std::string& target) const {
  const double rank = rank_.of(target);
  return static_cast<float>(alpha_.of(target) / (rank_stabilized_ ? std::sqrt(rank) : rank));
}

bool LoraConfig::saves(const std::string& module) const { return saved_.holds(module); }

bool LoraConfig::targets_parameter(const std::string& name) const { return parameters_.holds(name); }

std::optional<std::string> LoraConfig::option_that_skips(const std::string& module, int64_t layer) const {
  if (excluded_.holds(module)) return "exclude_modules";
  if (!targets_.empty() && !targets_.holds(module)) return "target_modules";
  // A module that is named in full, or by a regular expression, is taken in any layer.
  const bool in_any_layer = targets_.pattern != nullptr || std::ranges::contains(targets_.endings, module);
  if (!in_any_layer && !layers_.empty() && !std::ranges::contains(layers_, layer)) return "layers_to_transform";
  return std::nullopt;
}

std::vector<int64_t> LoraConfig::trained_tokens(const std::string& module) const {
  for (const auto& [ending, tokens] : tokens_) {
    if (ends_with_module(module, ending)) return tokens;
  }
  return {};
}

}  // namespace lfm
