// Picks the next token from its logits.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "lib/model/sampling.h"
#include "lib/text/vocabulary.h"

namespace lfm {

/// Applied in transformers' order: penalty, temperature, top-k, top-p, min-p. The defaults are greedy.
struct Sampling {
  double temperature = 0;
  int64_t top_k = 0;  ///< Zero for no limit.
  double top_p = 1, min_p = 0;
  double repetition_penalty = 1;  ///< On every token of the context.
  uint64_t seed = 0;

  /// Replaces the settings that `values` has.
  void apply(const SamplingDefaults& values);
};

class Sampler {
 public:
  explicit Sampler(const Sampling& settings) : settings_(settings), random_(settings.seed) {}

  /// Draws one random number for each call, so a seed gives the same text however the tokens were batched.
  TokenId pick(std::span<const float> logits, std::span<const TokenId> context);

 private:
  struct Candidate {
    TokenId id;
    float weight;
  };

  void keep_likeliest();

  Sampling settings_;
  std::mt19937_64 random_;
  std::vector<float> penalized_;
  std::vector<Candidate> candidates_;
};

/// The first of the largest.
TokenId argmax(std::span<const float> logits);

}  // namespace lfm
