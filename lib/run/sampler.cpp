#include "lib/run/sampler.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "lib/run/cpu/rows.h"

namespace lfm {
namespace {

/// Calls `visit(id)` for each logit above `floor`, which `visit` may raise. A GPU waits for the sampler, so the others
/// are passed over a vector at a time.
template <class Visit>
void for_each_above(std::span<const float> logits, const float& floor, const Visit& visit) {
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (!(logits[id] > floor)) id += cpu::first_above(&logits[id], std::ssize(logits) - id, floor);
    if (id < std::ssize(logits)) visit(static_cast<TokenId>(id));
  }
}

/// A value just below the `count` largest logits.
float floor_under(std::span<const float> logits, int64_t count) {
  std::priority_queue<float, std::vector<float>, std::greater<>> largest;
  float floor = -HUGE_VALF;
  for_each_above(logits, floor, [&](TokenId id) {
    largest.push(logits[id]);
    if (std::ssize(largest) > count) largest.pop();
    if (std::ssize(largest) == count) floor = largest.top();
  });
  return std::nextafter(floor, -HUGE_VALF);
}

}  // namespace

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
  for_each_above(logits, largest, [&](TokenId id) { largest = logits[best = id]; });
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
  // One more than top-k keeps, so that `keep_likeliest` still sees that it has to cut.
  const bool has_top = settings_.top_k > 0 && settings_.top_k < std::ssize(logits);
  for_each_above(logits, has_top ? floor_under(logits, settings_.top_k + 1) : -HUGE_VALF, [&](TokenId id) {
    const double below = logits[id] - logits[best];
    if (below >= kNegligible * settings_.temperature)
      candidates_.push_back({id, std::exp(static_cast<float>(below / settings_.temperature))});
  });
  keep_likeliest();
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  double left = total * std::ldexp(static_cast<double>(random_() >> 11), -53);
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.id;
  }
  return best;
}

}  // namespace lfm
