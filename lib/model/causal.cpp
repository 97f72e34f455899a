#include "lib/model/causal.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "lib/model/embedder.h"

namespace lfm {
namespace {

struct Kind {
  std::string_view name;
  std::optional<Purpose> purpose;
};
constexpr Kind kEncoder{"a bidirectional encoder", Purpose::Encoder}, kEmbedder{"an embedding model", Purpose::Encoder},
    kDraft{"a draft for speculative decoding", Purpose::Draft};

struct Evidence {
  std::string fact;
  Kind kind;

  std::string conclusion() const { return fmt::format("{}, so this is {}", fact, kind.name); }
};

std::string architecture_of(const Checkpoint& checkpoint) {
  return checkpoint.metadata.string("general.architecture").value_or("");
}

std::optional<Evidence> search_metadata(const Checkpoint& checkpoint) {
  const GgufMetadata& metadata = checkpoint.metadata;
  const std::string architecture = architecture_of(checkpoint);
  if (const std::string key = architecture + ".target_layers"; metadata.find(key) != nullptr)
    return {{key + " is set", kDraft}};
  if (const std::string key = architecture + ".attention.causal"; !metadata.boolean(key).value_or(true))
    return {{key + " is false", kEncoder}};
  if (const std::string key = architecture + ".pooling_type"; metadata.integer(key) > 0)
    return {{key + " is set", kEmbedder}};
  return std::nullopt;
}

std::optional<Evidence> search_config(const Checkpoint& checkpoint) {
  const Json config = json_asset(checkpoint, "config.json");
  const std::string classes = dump_json(config.value("architectures", Json()));
  // Custom code is named here even where `architectures` still has the base model's class.
  const std::string all_classes = classes + dump_json(config.value("auto_map", Json()));
  constexpr std::pair<const char*, Kind> kMarks[] = {
      {"Draft", kDraft},           {"DSpark", kDraft},        {"Eagle", kDraft},
      {"Bidirectional", kEncoder}, {"ForMaskedLM", kEncoder}, {"D1Model", {"a model that scores options"}}};
  for (const auto& [mark, kind] : kMarks) {
    if (all_classes.contains(mark)) return {{fmt::format("the config names a {} class", mark), kind}};
  }
  // Many causal models offer a classifier in `auto_map`.
  if (classes.contains("Classification")) return {{"the config names a Classification class", {"a classifier"}}};
  if (config.value("is_causal", Json()) == false) return {{"is_causal is false", kEncoder}};
  if (config.value("use_bidirectional_attention", Json()) == true)
    return {{"use_bidirectional_attention is true", kEncoder}};
  if (!config.value("dflash_config", Json()).is_null()) return {{"the config has a dflash_config", kDraft}};
  if (classes.ends_with("Model\"]") && pooling_folder(checkpoint))
    return {{"modules.json pools a model without a head", kEmbedder}};
  return std::nullopt;
}

std::optional<Evidence> search(const Checkpoint& checkpoint) {
  if (auto found = checkpoint.container == Container::Gguf ? search_metadata(checkpoint) : search_config(checkpoint))
    return found;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.name.starts_with("dense_2.") || tensor.name.contains("_Dense."))
      return {{tensor.name + " projects the last layer's output", kEmbedder}};
    if (tensor.name.starts_with("markov_")) return {{"there is a tensor " + tensor.name, kDraft}};
  }
  return std::nullopt;
}

bool has_family(const Checkpoint& checkpoint, Purpose purpose) {
  if (checkpoint.container == Container::Gguf)
    return find_family(architecture_of(checkpoint), &Family::gguf_architecture, purpose) != nullptr;
  const Json config = json_asset(checkpoint, "config.json");
  const auto is_named = [&](std::string_view name) {
    return config.value("architectures", Json()) == Json::array({name});
  };
  return std::ranges::any_of(all_families(), [&](const Family& family) {
    return family.purpose == purpose && config.value("model_type", Json()) == Json(family.model_type) &&
           (is_named(family.class_name) || std::ranges::any_of(family.other_classes, is_named));
  });
}

[[noreturn]] void refuse(const Checkpoint& checkpoint, const Evidence& evidence) {
  throw Error(checkpoint.where, evidence.conclusion() + " and cannot generate text",
              "To generate text, give a causal language model");
}

}  // namespace

void require_causal(const Checkpoint& checkpoint) {
  if (const std::optional<Evidence> evidence = search(checkpoint)) refuse(checkpoint, *evidence);
}

Purpose read_purpose(const Checkpoint& checkpoint, std::string& why_no_text) {
  const std::optional<Evidence> evidence = search(checkpoint);
  if (!evidence) return Purpose::Text;
  const std::optional<Purpose> purpose = evidence->kind.purpose;
  if (!purpose || !has_family(checkpoint, *purpose)) refuse(checkpoint, *evidence);
  why_no_text = evidence->conclusion();
  return *purpose;
}

}  // namespace lfm
