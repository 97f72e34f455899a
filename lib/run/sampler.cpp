#include "lib/run/sampler.h"

#include <algorithm>
#include <cmath>

namespace lfm {

void Sampling::apply(const SamplingDefaults& values) {
  temperature = values.temperature.value_or(temperature);
  top_k = std::llround(values.top_k.value_or(top_k));
  top_p = values.top_p.value_or(top_p);
  min_p = values.min_p.value_or(min_p);
  repetition_penalty = values.repetition_penalty.value_or(repetition_penalty);
}

TokenId argmax(std::span<const float> logits) {
  TokenId best = 0;
  float largest = logits[0];
  for (TokenId id = 1; id < std::ssize(logits); ++id) {
    if (logits[id] > largest) [[unlikely]] {
      largest = logits[best = id];
    }
  }
  return best;
}

void Sampler::keep_likeliest() {
  const auto likelier = [](const Candidate& a, const Candidate& b) {
    return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
  };
  if (settings_.top_k > 0 && settings_.top_k < std::ssize(candidates_)) {
    std::ranges::partial_sort(candidates_, candidates_.begin() + settings_.top_k, likelier);
    candidates_.resize(settings_.top_k);
  }
  if (settings_.top_p < 1) {
    double total = 0, kept = 0;
    for (const Candidate& candidate : candidates_) total += candidate.weight;
    // Tokens this unlikely cannot add up to the share that is cut, so they need no sorting.
    const double floor = std::min((1 - settings_.top_p) * total / static_cast<double>(candidates_.size()), 1.0);
    std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < floor; });
    std::ranges::sort(candidates_, likelier);
    size_t count = 0;
    while (count < candidates_.size() && (count == 0 || kept < settings_.top_p * total))
      kept += candidates_[count++].weight;
    candidates_.resize(count);
  }
  std::erase_if(candidates_,
                [&](const Candidate& candidate) { return candidate.weight < std::min(settings_.min_p, 1.0); });
}

TokenId Sampler::pick(std::span<const float> logits, std::span<const TokenId> context) {
  if (const auto penalty = static_cast<float>(settings_.repetition_penalty); penalty != 1 && penalty > 0) {
    penalized_.assign(logits.begin(), logits.end());
    for (const TokenId id : context) penalized_[id] = logits[id] > 0 ? logits[id] / penalty : logits[id] * penalty;
    logits = penalized_;
  }
  const TokenId best = argmax(logits);
  if (settings_.temperature <= 0) return best;

  constexpr double kNegligible = -25;  // A whole vocabulary this far down weighs a few millionths.
  candidates_.clear();
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    const double below = logits[id] - logits[best];
    if (below >= kNegligible * settings_.temperature)
      candidates_.push_back({id, std::exp(static_cast<float>(below / settings_.temperature))});
  }
  keep_likeliest();
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  double left = total * std::ldexp(static_cast<double>(random_() >> 11), -53);
  for (const Candidate& candidate : candidates_) {
    if ((left -= candidate.weight) < 0) return candidate.id;
  }
  return best;
}

}  // namespace lfm
