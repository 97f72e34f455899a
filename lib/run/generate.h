// Continues a prompt.
#pragma once

#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "lib/run/sampler.h"
#include "lib/run/session.h"

namespace lfm {

enum class StopReason { StopToken, Length, ContextFull, Interrupted };

/// "eos", "length", "context" or "interrupted".
const char* to_string(StopReason reason);

struct GenerateOptions {
  Sampling sampling;
  int64_t max_tokens = std::numeric_limits<int64_t>::max();
  std::vector<TokenId> stop_ids;
  /// Checks several guessed tokens in one pass where that pays. The result is the same either way.
  bool speculate = true;
  /// Gets each token but a stop token as it is picked. Returning false interrupts.
  std::function<bool(TokenId)> on_token;
  /// If set, gets the logits of every position of the prompt.
  Session::LogitsSink on_prompt_logits;
  Progress progress;
};

struct Generation {
  std::vector<TokenId> ids;  ///< With the stop token, if one ended it.
  StopReason stop_reason = StopReason::Length;
  int64_t reused_tokens = 0;  ///< Of the prompt, which the session already held.
  int64_t passes = 0, drafts = 0, accepted_drafts = 0;
  double prefill_seconds = 0, decode_seconds = 0;

  /// Every token after the first, which the prompt's pass yields.
  int64_t decoded_tokens() const { return passes + accepted_drafts; }
};

/// Whatever start of `prompt` the session already holds is not run again.
Generation generate(Session& session, std::span<const TokenId> prompt, const GenerateOptions& options);

}  // namespace lfm
