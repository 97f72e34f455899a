#include "lib/model/sampling.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/model/config_reader.h"

namespace lfm {
namespace {

struct Key {
  std::optional<double> SamplingDefaults::* field;
  const char *config, *gguf;
};
constexpr Key kKeys[] = {
    {&SamplingDefaults::temperature, "temperature", "general.sampling.temp"},
    {&SamplingDefaults::top_k, "top_k", "general.sampling.top_k"},
    {&SamplingDefaults::top_p, "top_p", "general.sampling.top_p"},
    {&SamplingDefaults::min_p, "min_p", "general.sampling.min_p"},
    {&SamplingDefaults::repetition_penalty, "repetition_penalty", "general.sampling.penalty_repeat"}};

}  // namespace

SamplingDefaults load_sampling(const Checkpoint& checkpoint) {
  const Json json = json_asset(checkpoint, "generation_config.json");
  Findings unused;
  ConfigReader config(json, checkpoint.where + "/generation_config.json", unused);
  SamplingDefaults sampling;
  for (const Key& key : kKeys) {
    const auto value =
        checkpoint.container == Container::Gguf ? checkpoint.metadata.real(key.gguf) : config.get<double>(key.config);
    // Through float32's shortest decimal, so that both containers give the same number.
    if (value && *value >= 0 && *value < 1e9) sampling.*key.field = as_written(static_cast<float>(*value));
  }
  if (const std::optional<bool> samples = config.get<bool>("do_sample")) {
    sampling.temperature = *samples ? sampling.temperature.value_or(1) : 0;
  }
  return sampling;
}

void write_sampling(const SamplingDefaults& sampling, GgufMetadata& metadata) {
  for (const Key& key : kKeys) {
    const std::optional<double>& value = sampling.*key.field;
    if (!value) continue;
    metadata.set(key.gguf, key.field == &SamplingDefaults::top_k ? GgufValue(static_cast<int32_t>(*value))
                                                                 : GgufValue(static_cast<float>(*value)));
  }
}

void write_sampling(const SamplingDefaults& sampling, Json& generation_config) {
  for (const Key& key : kKeys) {
    const std::optional<double>& value = sampling.*key.field;
    if (!value) continue;
    generation_config[key.config] = key.field == &SamplingDefaults::top_k ? Json(std::llround(*value)) : Json(*value);
  }
  if (sampling.temperature) generation_config["do_sample"] = *sampling.temperature > 0;
  if (sampling.temperature == 0.0) generation_config.erase("temperature");  // transformers refuses a zero.
}

}  // namespace lfm
