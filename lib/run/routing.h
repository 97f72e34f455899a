// Chooses each token's experts, and sorts the choices so that an expert's weights are read once.
#pragma once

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

  /// The weight of a chosen expert, where the scores of all chosen ones add up to `sum`.
  LFM_HOST_DEVICE float weight(float score, float sum) const { return score / (normalize ? sum + epsilon : 1) * scale; }
};
Routing routing_of(const Settings& settings);

/// Turns the router's logits into `scores`, in place, and fills `chosen`, best first. `bias` may be null.
void route(float* scores, const float* bias, const Routing& routing, Choice* chosen);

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
