// SentencePiece and tiktoken keep no merges: they join any two neighbours that make a token, the best-scored first.
#pragma once

#include <span>
#include <vector>

#include "lib/text/vocabulary.h"

namespace lfm {

/// Sets the merges that have the same effect as one score for each token.
void set_merges_from_scores(std::span<const float> scores, Vocabulary& vocabulary);

/// The reverse, for a SentencePiece vocabulary. Refuses merges that no scores can stand for.
std::vector<float> scores_from_merges(const Vocabulary& vocabulary);

}  // namespace lfm
