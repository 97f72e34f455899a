#include "lib/model/causal.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace lfm {
namespace {

constexpr std::string_view kEncoder = "a bidirectional encoder", kEmbedder = "an embedding model",
                           kDraft = "a draft for speculative decoding";

[[noreturn]] void refuse(const Checkpoint& checkpoint, std::string_view evidence, std::string_view kind) {
  throw Error(checkpoint.where, fmt::format("{}, so this is {} and cannot generate text", evidence, kind),
              "`inspect`, `diff` and `tokenize` work on it; for the rest, give a causal language model");
}

void check_metadata(const Checkpoint& checkpoint) {
  const GgufMetadata& metadata = checkpoint.metadata;
  const std::string architecture = metadata.string("general.architecture").value_or("");
  if (const std::string key = architecture + ".attention.causal"; !metadata.boolean(key).value_or(true))
    refuse(checkpoint, key + " is false", kEncoder);
  if (const std::string key = architecture + ".pooling_type"; metadata.integer(key) > 0)
    refuse(checkpoint, key + " is set", kEmbedder);
}

void check_config(const Checkpoint& checkpoint) {
  const Json config = json_asset(checkpoint, "config.json");
  const std::string classes = dump_json(config.value("architectures", Json()));
  // Custom code is named here even where `architectures` still has the base model's class.
  const std::string all_classes = classes + dump_json(config.value("auto_map", Json()));
  constexpr std::pair<const char*, std::string_view> kMarks[] = {
      {"Draft", kDraft},           {"DSpark", kDraft},        {"Eagle", kDraft},
      {"Bidirectional", kEncoder}, {"ForMaskedLM", kEncoder}, {"D1Model", "a model that scores options"}};
  for (const auto& [mark, kind] : kMarks) {
    if (all_classes.find(mark) != std::string::npos)
      refuse(checkpoint, fmt::format("the config names a {} class", mark), kind);
  }
  // Many causal models offer a classifier in `auto_map`.
  if (classes.find("Classification") != std::string::npos)
    refuse(checkpoint, "the config names a Classification class", "a classifier");
  if (config.value("is_causal", Json()) == false) refuse(checkpoint, "is_causal is false", kEncoder);
  if (config.value("use_bidirectional_attention", Json()) == true)
    refuse(checkpoint, "use_bidirectional_attention is true", kEncoder);
  if (!config.value("dflash_config", Json()).is_null()) refuse(checkpoint, "the config has a dflash_config", kDraft);
}

}  // namespace

void require_causal(const Checkpoint& checkpoint) {
  checkpoint.container == Container::Gguf ? check_metadata(checkpoint) : check_config(checkpoint);
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.name.starts_with("dense_2.") || tensor.name.find("_Dense.") != std::string::npos)
      refuse(checkpoint, tensor.name + " projects the last layer's output", kEmbedder);
    if (tensor.name.starts_with("markov_")) refuse(checkpoint, "there is a tensor " + tensor.name, kDraft);
  }
}

}  // namespace lfm
