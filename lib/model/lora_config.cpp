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
constexpr std::string_view kInert[] = {"auto_mapping",
                                       "base_model_name_or_path",
                                       "bias",
                                       "eva_config",
                                       "exclude_modules",
                                       "inference_mode",
                                       "layers_pattern",
                                       "layers_to_transform",
                                       "lora_dropout",
                                       "megatron_core",
                                       "peft_version",
                                       "qalora_group_size",
                                       "revision",
                                       "runtime_config",
                                       "target_modules",
                                       "target_parameters",
                                       "task_type",
                                       "use_dora"};
/// The others, such as PiSSA, also change the base's weights.
constexpr std::string_view kPlainStarts[] = {"true", "false", "null", R"("gaussian")", R"("eva")", R"("orthogonal")"};

bool ends_with_module(const std::string& name, const std::string& ending) {
  return name == ending || name.ends_with("." + ending);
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
      start != nullptr && std::ranges::count(kPlainStarts, dump_json(*start)) == 0) {
    refuse("init_lora_weights", *start);
  }

  const auto patterned = [&](const char* key, const char* pattern_key) {
    Patterned result{reader.get<double>(key).value_or(8)};
    const Json* patterns = reader.find(pattern_key);
    if (patterns == nullptr || patterns->is_null()) return result;
    for (const auto& item : patterns->items()) {
      const std::string pattern = R"((.*\.)?()" + item.key() + ")$";
      int error = 0;
      PCRE2_SIZE offset = 0;
      pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_ANCHORED,
                                       &error, &offset, nullptr);
      auto& exception = result.exceptions.emplace_back(std::shared_ptr<pcre2_code>(code, pcre2_code_free), 0);
      if (code == nullptr || !patterns->is_object() || !item.value().is_number())
        reader.refuse(pattern_key, "does not map regular expressions to numbers at " + item.key());
      exception.second = item.value().get<double>();
    }
    return result;
  };
  rank_ = patterned("r", "rank_pattern");
  alpha_ = patterned("lora_alpha", "alpha_pattern");
  rank_stabilized_ = reader.get<bool>("use_rslora").value_or(false);
  keeps_head_tied_ = reader.get<bool>("ensure_weight_tying").value_or(false);
  saved_ = reader.get<std::vector<std::string>>("modules_to_save").value_or(saved_);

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
    const bool known = reader.was_read(item.key()) || std::ranges::count(kInert, item.key()) > 0;
    if (!off && !known && !item.key().starts_with("unsloth")) refuse(item.key(), item.value());
  }
}

double LoraConfig::Patterned::of(const std::string& target) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  for (const auto& [pattern, value] : exceptions) {
    const auto* text = reinterpret_cast<PCRE2_SPTR>(target.data());
    if (pcre2_match(pattern.get(), text, target.size(), 0, 0, match.get(), nullptr) >= 0) return value;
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

bool LoraConfig::saves(const std::string& module) const {
  return std::ranges::any_of(saved_, [&](const std::string& ending) { return ends_with_module(module, ending); });
}

std::vector<int64_t> LoraConfig::trained_tokens(const std::string& module) const {
  for (const auto& [ending, tokens] : tokens_) {
    if (ends_with_module(module, ending)) return tokens;
  }
  return {};
}

}  // namespace lfm
