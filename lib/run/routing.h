// Chooses a token's experts.
#pragma once

#include <span>

#include "lib/model/settings.h"

namespace lfm {

struct Choice {
  int32_t expert;
  float weight;
};

/// Turns the router's `logits` into scores, in place, and fills `chosen`, best first. `bias` may be empty.
void route(std::span<float> logits, std::span<const float> bias, const Settings& settings, std::span<Choice> chosen);

}  // namespace lfm
