// The sampling settings that a model's publisher recommends.
#pragma once

#include <optional>

#include "formats/json.h"
#include "lib/model/checkpoint.h"

namespace lfm {

struct SamplingDefaults {
  std::optional<double> temperature, top_k, top_p, min_p, repetition_penalty;

  bool operator==(const SamplingDefaults&) const = default;
};

/// From `generation_config.json`, or from a GGUF's `general.sampling` keys.
SamplingDefaults load_sampling(const Checkpoint& checkpoint);

void write_sampling(const SamplingDefaults& sampling, GgufMetadata& metadata);
void write_sampling(const SamplingDefaults& sampling, Json& generation_config);

}  // namespace lfm
