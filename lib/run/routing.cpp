#include "lib/run/routing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lfm {

Routing routing_of(const Settings& settings) {
  return {static_cast<int32_t>(settings.experts),
          static_cast<int32_t>(settings.experts_used),
          settings.gating == Gating::Sigmoid,
          settings.normalize_routing,
          settings.routing_epsilon,
          settings.routed_scale};
}

void route(float* scores, const float* bias, const Routing& routing, Choice* chosen) {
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
  for (int32_t i = 0; i < routing.used; ++i) chosen[i].weight = routing.weight(chosen[i].weight, sum);
}

ExpertRows::ExpertRows(std::span<const Choice> choices, int32_t used)
    : token_of_row(choices.size()), row_of_choice(choices.size()) {
  std::vector<int32_t> next_rows;  // At first each expert's count.
  for (const Choice& choice : choices) {
    if (choice.expert >= std::ssize(next_rows)) next_rows.resize(choice.expert + 1);
    ++next_rows[choice.expert];
  }
  for (int32_t expert = 0, row = 0; expert < std::ssize(next_rows); ++expert) {
    const int32_t count = std::exchange(next_rows[expert], row);
    if (count > 0) ranges.push_back({expert, row, count});
    row += count;
  }
  for (int32_t choice = 0; choice < std::ssize(choices); ++choice) {
    row_of_choice[choice] = next_rows[choices[choice].expert]++;
    token_of_row[row_of_choice[choice]] = choice / used;
  }
}

}  // namespace lfm
