#include "lib/run/routing.h"

#include <algorithm>
#include <cmath>

namespace lfm {

void route(std::span<float> logits, std::span<const float> bias, const Settings& settings, std::span<Choice> chosen) {
  if (settings.gating == Gating::Sigmoid) {
    for (float& score : logits) score = 1 / (1 + std::exp(-score));
  } else {
    const float largest = std::ranges::max(logits);
    float sum = 0;
    for (float& score : logits) sum += score = std::exp(score - largest);
    for (float& score : logits) score /= sum;
  }
  // An insertion sort, which also ends well on a damaged model's NaN.
  const auto rank = [&](int32_t expert) { return logits[expert] + (bias.empty() ? 0 : bias[expert]); };
  for (int32_t expert = 0; expert < std::ssize(logits); ++expert) {
    size_t place = std::min<size_t>(expert, chosen.size());
    for (; place > 0 && rank(expert) > rank(chosen[place - 1].expert); --place) {
      if (place < chosen.size()) chosen[place] = chosen[place - 1];
    }
    if (place < chosen.size()) chosen[place] = {expert, logits[expert]};
  }
  float sum = 0;
  for (const Choice& choice : chosen) sum += choice.weight;
  const float divisor = settings.normalize_routing ? sum + settings.routing_epsilon : 1;
  for (Choice& choice : chosen) choice.weight = choice.weight / divisor * settings.routed_scale;
}

}  // namespace lfm
