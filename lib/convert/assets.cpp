#include "lib/convert/assets.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "formats/ascii.h"
#include "lib/model/config.h"
#include "lib/model/gguf_settings.h"
#include "lib/model/rescale.h"
#include "lib/model/sampling.h"
#include "lib/model/vision_settings.h"

namespace lfm {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kCard = "README.md";
constexpr std::string_view kAssetNames[] = {kConfig,
                                            kGenerationConfig,
                                            kCard,
                                            kCalibrationAsset,
                                            kProcessorAsset,
                                            kPreprocessorAsset,
                                            "tokenizer.json",
                                            "tokenizer_config.json",
                                            "special_tokens_map.json",
                                            "added_tokens.json",
                                            "vocab.json",
                                            "merges.txt",
                                            "tokenizer.model",
                                            "tokenizer.pkl",
                                            "chat_template.jinja",
                                            "chat_template.json",
                                            "additional_chat_templates/tool_use.jinja",
                                            "LICENSE",
                                            "LICENSE.txt",
                                            "LICENSE.md",
                                            "LICENCE",
                                            "NOTICE",
                                            "USE_POLICY.md"};

/// A field of the model card, and the GGUF key that holds it.
constexpr std::pair<const char*, const char*> kLicenceKeys[] = {
    {"license", "general.license"}, {"license_name", "general.license.name"}, {"license_link", "general.license.link"}};
constexpr std::string_view kHubUrl = "https://huggingface.co/";

std::string trimmed(const std::string& text) {
  constexpr const char* kNoise = " \t\r\"'";
  const size_t first = text.find_first_not_of(kNoise);
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kNoise) + 1 - first);
}

/// The top-level fields of a card's YAML front matter, each a scalar or a list of scalars.
std::map<std::string, std::vector<std::string>> read_card(std::string_view card) {
  std::map<std::string, std::vector<std::string>> fields;
  std::istringstream lines{std::string(without_bom(card))};
  std::string line, key;
  if (!std::getline(lines, line) || trimmed(line) != "---") return fields;
  while (std::getline(lines, line) && trimmed(line) != "---") {
    line = line.substr(0, line.find(" #"));
    std::string value;
    if (trimmed(line).starts_with("- ")) {
      value = trimmed(trimmed(line).substr(2));
    } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
      key = line.substr(0, colon);
      value = trimmed(line.substr(colon + 1));
    }
    const bool is_list = value.starts_with('[') && value.ends_with(']');
    std::istringstream items(is_list ? value.substr(1, value.size() - 2) : value);
    for (std::string item; std::getline(items, item, is_list ? ',' : '\n');) fields[key].push_back(trimmed(item));
  }
  return fields;
}

std::string base_model_key(size_t index, const char* field) {
  return "general.base_model." + std::to_string(index) + "." + field;
}

void write_card(const Checkpoint& source, GgufMetadata& metadata) {
  auto card = read_card(source.asset(kCard).value_or(""));
  for (const auto& [field, key] : kLicenceKeys) {
    if (!card[field].empty()) metadata.set(key, card[field].front());
  }
  const std::vector<std::string>& bases = card["base_model"];
  if (!bases.empty()) metadata.set("general.base_model.count", static_cast<uint32_t>(bases.size()));
  for (size_t i = 0; i < bases.size(); ++i) {
    const size_t slash = bases[i].find('/');
    metadata.set(base_model_key(i, "name"), bases[i].substr(slash + 1));
    if (slash != std::string::npos) metadata.set(base_model_key(i, "organization"), bases[i].substr(0, slash));
    metadata.set(base_model_key(i, "repo_url"), std::string(kHubUrl) + bases[i]);
  }
}

std::string model_name(const Checkpoint& source) {
  const std::string& name = source.bundle ? source.bundle->info.source : source.location.name;
  return source.metadata.string("general.name").value_or(name.substr(name.rfind('/') + 1));
}

/// Empty if the metadata has nothing for a card to say.
std::string card_from(const GgufMetadata& metadata) {
  std::string fields, bases;
  for (const auto& [field, key] : kLicenceKeys) {
    if (const auto value = metadata.string(key)) fields += std::string(field) + ": " + dump_json(*value) + "\n";
  }
  for (size_t i = 0; const auto url = metadata.string(base_model_key(i, "repo_url")); ++i) {
    if (url->starts_with(kHubUrl)) bases += "- " + dump_json(url->substr(kHubUrl.size())) + "\n";
  }
  if (!bases.empty()) fields += "base_model:\n" + bases;
  return fields.empty() ? "" : "---\n" + fields + "---\n";
}

StringMap assets_from_gguf(const Checkpoint& source, const Model& model) {
  const Vocabulary vocabulary = load_vocabulary(source);
  StringMap assets = vocabulary_files(vocabulary);
  const auto id = [](std::optional<TokenId> token) { return token ? Json(*token) : Json(); };
  Json generation = {
      {"bos_token_id", id(vocabulary.bos)}, {"eos_token_id", id(vocabulary.eos)}, {"pad_token_id", id(vocabulary.pad)}};
  Json config = write_config(model);
  config.update(generation);
  if (vocabulary.stop_ids.size() > 1) generation["eos_token_id"] = vocabulary.stop_ids;
  write_sampling(load_sampling(source), generation);
  if (model.vision) {
    Json outer = write_vision_config(*model.vision);
    outer["image_token_id"] = image_token_of(*model.vision, vocabulary);
    outer["tie_word_embeddings"] = model.settings.tied_head;
    outer["text_config"] = config;
    config = outer;
    assets[kProcessorAsset] = dump_json(write_processor_config(*model.vision), 2) + "\n";
  }
  assets[kConfig] = dump_json(config, 2) + "\n";
  assets[kGenerationConfig] = dump_json(generation, 2) + "\n";
  if (std::string card = card_from(source.metadata); !card.empty()) assets[kCard] = std::move(card);
  return assets;
}

/// A wrapper's config, with the changes between two forms of its language model's.
Json with_changes(Json wrapper, const Json& before, const Json& after) {
  for (const auto& item : after.items()) {
    const std::string& key = item.key();
    if (before.contains(key) && before[key] == item.value()) continue;
    wrapper["text_config"][key] = item.value();
    const bool is_type = key.ends_with("dtype");
    if (is_type || key.starts_with("tie_")) wrapper[key] = item.value();
    if (is_type && wrapper.contains("vision_config")) wrapper["vision_config"][key] = item.value();
  }
  wrapper.erase("quantization_config");
  wrapper["text_config"].erase("quantization_config");
  return wrapper;
}

/// Changes only what the conversion has made untrue, and leaves the text alone if that is nothing.
void update_config(std::string& text, const Plan& plan) {
  const Json original = parse_json_object(text, kConfig);
  Json config = language_config(original, kConfig);
  config.erase("quantization_config");
  const Model& model = plan.model;
  if (!model.settings.tied_head) {
    if (model.family->defaults.tied_head || config.contains("tie_word_embeddings"))
      config["tie_word_embeddings"] = false;
    if (config.contains("tie_embedding")) config["tie_embedding"] = false;
  }
  if (config.contains("vocab_size")) config["vocab_size"] = model.settings.vocabulary;
  if (plan.container == Container::Safetensors) {
    const Type type = std::ranges::max(plan.tensors, {}, [](const PlannedTensor& tensor) {
                        return tensor.output().bytes;
                      }).encoding.type;
    const char* name = type == Type::F32 ? "float32" : type == Type::F16 ? "float16" : "bfloat16";
    config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = name;
    if (config.contains("dtype")) config["dtype"] = name;
  }
  if (model.vision) config = with_changes(original, language_config(original, kConfig), config);
  if (config != original) text = dump_config(config);
}

}  // namespace

bool is_asset_name(const std::string& name) { return std::ranges::contains(kAssetNames, name); }

StringMap assets_for(const Checkpoint& source, const Plan& plan) {
  StringMap assets;
  if (source.container == Container::Gguf) assets = assets_from_gguf(source, plan.model);
  for (const std::string_view name : kAssetNames) {
    if (auto content = source.asset(std::string(name))) assets.emplace(name, std::move(*content));
  }
  if (!plan.model.vision) {
    for (const char* name : {kProcessorAsset, kPreprocessorAsset}) assets.erase(name);
  }
  update_config(assets.at(kConfig), plan);
  if (!plan.model.calibration.empty()) assets[kCalibrationAsset] = plan.model.calibration;
  for (auto& [name, content] : assets) {
    // transformers cannot read a byte order mark.
    if (plan.container == Container::Safetensors) content = std::string(without_bom(content));
  }
  return assets;
}

GgufMetadata metadata_for(const Checkpoint& source, const Plan& plan) {
  GgufMetadata metadata(source.where);
  if (source.container == Container::Gguf) {
    for (const auto& [key, value] : source.metadata.entries()) {
      if (!key.starts_with("split.")) metadata.append(key, value);
    }
    forget_spare_layers(plan.model, metadata);
  } else {
    write_gguf_settings(plan.model, metadata);
    metadata.set("general.type", std::string("model"));
    metadata.set("general.name", model_name(source));
    write_card(source, metadata);
    write_sampling(load_sampling(source), metadata);
    write_vocabulary(load_vocabulary(source), plan.model.settings.vocabulary, plan.model.family->gguf_architecture,
                     metadata);
  }
  if (!plan.model.calibration.empty()) metadata.set(kCalibrationKey, plan.model.calibration);
  metadata.set("general.quantization_version", uint32_t{2});
  if (const std::optional<uint32_t> label = plan.file_type()) {
    metadata.set("general.file_type", *label);
  } else if (!std::ranges::all_of(plan.tensors, &PlannedTensor::is_copied)) {
    metadata.erase("general.file_type");  // The source's label no longer holds.
  }
  return metadata;
}

GgufMetadata projector_metadata_for(const Checkpoint& source, const Plan& plan, Type type) {
  GgufMetadata metadata(source.where);
  write_vision_settings(*plan.model.vision, metadata);
  metadata.set("general.name", model_name(source));
  write_card(source, metadata);
  for (const auto& [field, key] : kLicenceKeys) {
    if (const GgufValue* value = source.metadata.find(key)) metadata.set(key, *value);
  }
  metadata.set("general.quantization_version", uint32_t{2});
  if (std::ranges::contains(preset_names(), lowercase(name_of(type))))
    metadata.set("general.file_type", preset(name_of(type)).file_type.value());
  return metadata;
}

}  // namespace lfm
