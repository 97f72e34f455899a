// Next-token distributions, compared position by position.
#pragma once

#include <span>
#include <vector>

#include "lib/verify/pass.h"
#include "lib/verify/report.h"

namespace lfm {

/// One position. The source's fields are zero where there is none.
struct Score {
  double loss = 0;  ///< Minus the log-probability of the token that follows. Infinite if a logit is not finite.
  double source_loss = 0, kl = 0;
  /// By how many logits the source prefers its own best token to the file's.
  double regret = 0;
  bool agrees = false;
};

/// A source's distributions, cut down to their likeliest tokens. All others count as one, so a KL from it is a lower
/// bound.
struct TopTokens {
  int64_t width = 0;
  std::vector<TokenId> ids;  ///< `width` for each position, best first.
  std::vector<float> log_probabilities;
  std::vector<float> losses;
};

TopTokens top_tokens(const Pass& source, std::span<const TokenId> targets, int64_t width, ThreadPool& pool);

/// What positions are scored against: a pass of the source, else its saved top tokens, else nothing.
struct Scorer {
  std::span<const TokenId> targets;
  const Pass* source = nullptr;
  const TopTokens* top = nullptr;

  /// `logits` has `count` rows, for the scored positions from `first` on.
  std::vector<Score> score(int64_t first, int64_t count, std::span<const float> logits, ThreadPool& pool) const;
  std::vector<Score> score(const Pass& pass, ThreadPool& pool, const Progress& progress) const;
};

double perplexity_of(std::span<const Score> scores, double Score::* loss = &Score::loss);
Divergence divergence_of(std::span<const Score> scores);

}  // namespace lfm
