#include "lib/run/states.h"

#include <fmt/core.h>

#include <algorithm>

#include "lib/run/backend.h"

namespace lfm {

States embed_windows(const Model& model, std::span<const std::vector<TokenId>> windows, ThreadPool& pool) {
  const Program program = lower(model, {.end_layer = 0, .head = false});
  const std::unique_ptr<Backend> backend = make_cpu_backend(program, Precision::Standard, pool);
  States states;
  for (const std::vector<TokenId>& window : windows) {
    if (const auto [least, most] = std::ranges::minmax(window); least < 0 || most >= model.settings.vocabulary) {
      throw Error(model.where, fmt::format("the embedding has no row for token {}", least < 0 ? least : most),
                  "Use the tokenizer that belongs to these weights");
    }
    backend->embed(window, states.emplace_back(window.size() * model.settings.hidden));
  }
  return states;
}

}  // namespace lfm
