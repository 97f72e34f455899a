// The start of a run that takes many windows of tokens through a model a layer at a time.
#pragma once

#include <span>
#include <vector>

#include "lib/model/model.h"
#include "lib/support/thread_pool.h"

namespace lfm {

/// The hidden rows of each window.
using States = std::vector<std::vector<float>>;

/// Throws if the model has no row for one of the tokens. No window is empty.
States embed_windows(const Model& model, std::span<const std::vector<TokenId>> windows, ThreadPool& pool);

}  // namespace lfm
