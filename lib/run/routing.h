// Chooses each token's experts, and sorts the choices so that an expert's weights are read once.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "lib/model/settings.h"
#include "quant/host_device.h"

namespace lfm {

struct Choice {
  int32_t expert;
  float weight;
};

/// The routing settings, as plain data.
struct Routing {
  int32_t experts, used;
  bool sigmoid, normalize;
  float epsilon, scale;
};
Routing routing_of(const Settings& settings);

/// Turns the router's logits into `scores`, in place, and fills `chosen`, best first. `bias` may be null.
LFM_HOST_DEVICE void route(float* scores, const float* bias, const Routing& routing, Choice* chosen) {
  float largest = scores[0], total = 0;
  for (int32_t i = 0; i < routing.experts; ++i) largest = fmaxf(largest, scores[i]);
  for (int32_t i = 0; i < routing.experts; ++i) {
    total += scores[i] = routing.sigmoid ? 1 / (1 + expf(-scores[i])) : expf(scores[i] - largest);
  }
  for (int32_t i = 0; i < routing.experts && !routing.sigmoid; ++i) scores[i] /= total;
  // An insertion sort, which also ends well on a damaged model's NaN.
  const auto rank = [&](int32_t expert) { return scores[expert] + (bias != nullptr ? bias[expert] : 0); };
  for (int32_t expert = 0; expert < routing.experts; ++expert) {
    int32_t place = expert < routing.used ? expert : routing.used;
    for (; place > 0 && rank(expert) > rank(chosen[place - 1].expert); --place) {
      if (place < routing.used) chosen[place] = chosen[place - 1];
    }
    if (place < routing.used) chosen[place] = {expert, scores[expert]};
  }
  float sum = 0;
  for (int32_t i = 0; i < routing.used; ++i) sum += chosen[i].weight;
  const float divisor = routing.normalize ? sum + routing.epsilon : 1;
  for (int32_t i = 0; i < routing.used; ++i) chosen[i].weight = chosen[i].weight / divisor * routing.scale;
}

/// One row for each choice, sorted by expert.
struct ExpertRows {
  struct Range {
    int32_t expert, first_row, count;
  };

  /// `choices` holds `used` of them for each token.
  ExpertRows(std::span<const Choice> choices, int32_t used);

  std::vector<int32_t> token_of_row, row_of_choice;
  std::vector<Range> ranges;  ///< Of the experts that were chosen at all.
};

}  // namespace lfm
