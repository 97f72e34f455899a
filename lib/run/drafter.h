// Guesses the next tokens from earlier text, for speculative decoding.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "lib/text/vocabulary.h"

namespace lfm {

/// Proposes what followed the last time that the latest three tokens occurred. It scores its own guesses whether or not
/// they were run, and stays silent while too few come true to pay for the larger batch.
class Drafter {
 public:
  /// `least_hit_rate` is the share of right guesses at which drafting starts to pay.
  explicit Drafter(double least_hit_rate) : least_hit_rate_(least_hit_rate) {}

  /// `context` only ever grows from one call to the next.
  std::vector<TokenId> draft(std::span<const TokenId> context, int64_t most);

 private:
  static constexpr size_t kGram = 3;

  double least_hit_rate_, hit_rate_ = 0.5;
  /// For the hash of each n-gram, the index of the token after its latest occurrence.
  std::unordered_map<uint64_t, size_t> follower_;
  size_t seen_ = kGram;
};

}  // namespace lfm
