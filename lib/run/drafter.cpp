#include "lib/run/drafter.h"

namespace lfm {

std::vector<TokenId> Drafter::draft(std::span<const TokenId> context, int64_t most) {
  if (context.size() < kGram) return {};
  const auto hash_before = [&](size_t end) {
    uint64_t hash = 0;
    for (const TokenId token : context.subspan(end - kGram, kGram)) hash = hash << 21 ^ static_cast<uint64_t>(token);
    return hash;
  };
  const bool is_prompt = follower_.empty();
  for (; seen_ < context.size(); ++seen_) {
    const auto [entry, is_new] = follower_.try_emplace(hash_before(seen_), seen_);
    if (!is_new && !is_prompt) hit_rate_ += ((context[entry->second] == context[seen_] ? 1 : 0) - hit_rate_) / 8;
    entry->second = seen_;
  }
  const auto found = follower_.find(hash_before(context.size()));
  std::vector<TokenId> guess;
  if (found == follower_.end()) return guess;
  // Each further token needs all before it to be right. A guess that reaches the end goes on through itself.
  for (double chance = hit_rate_; std::ssize(guess) < most && chance >= least_hit_rate_; chance *= hit_rate_) {
    const size_t from = found->second + guess.size();
    guess.push_back(from < context.size() ? context[from] : guess[from - context.size()]);
  }
  return guess;
}

}  // namespace lfm
