// A few greedy replies, and what is wrong with them.
#pragma once

#include <span>
#include <vector>

#include "lib/run/backend.h"
#include "lib/run/program.h"
#include "lib/text/tokenizer.h"
#include "lib/verify/report.h"

namespace lfm {

/// Chats, or for a model without a usable template, continuations.
std::vector<Sample> generate_samples(const Program& program, const Tokenizer& tokenizer, Compute compute,
                                     const Progress& progress);

/// Whether `ids` end in at least three rounds of one phrase that together are too long to be meant.
bool ends_in_loop(std::span<const TokenId> ids);

}  // namespace lfm
