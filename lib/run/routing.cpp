#include "lib/run/routing.h"

#include <algorithm>
#include <numeric>

namespace lfm {

Routing routing_of(const Settings& settings) {
  return {static_cast<int32_t>(settings.experts),
          static_cast<int32_t>(settings.experts_used),
          settings.gating == Gating::Sigmoid,
          settings.normalize_routing,
          settings.routing_epsilon,
          settings.routed_scale};
}

ExpertRows::ExpertRows(std::span<const Choice> choices, int32_t used) : row_of_choice(choices.size()) {
  std::vector<int32_t> order(choices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t choice) { return choices[choice].expert; });
  for (int32_t row = 0; row < std::ssize(order); ++row) {
    row_of_choice[order[row]] = row;
    token_of_row.push_back(order[row] / used);
    const int32_t expert = choices[order[row]].expert;
    if (ranges.empty() || ranges.back().expert != expert) ranges.push_back({expert, row, 0});
    ++ranges.back().count;
  }
}

}  // namespace lfm
