// Chooses experts, and adds their results up.
#pragma once

#include "lib/run/cuda/bodies/thread.h"

namespace lfm::cuda {

/// The parallel form of `route` in lib/run/routing.h. A whole warp calls it, and lane i gets choice i. `ranks` has room
/// for every expert.
template <class Thread>
LFM_DEVICE Choice choose_experts(const Route& job, int64_t token, float* ranks, Thread& thread) {
  const Routing& routing = job.routing;
  const int lane = thread.index % kWarp;
  const float* logits = job.logits + token * routing.experts;
  float largest = -INFINITY, total = 0;
  if (!routing.sigmoid) {
    for (int expert = lane; expert < routing.experts; expert += kWarp) largest = fmaxf(largest, logits[expert]);
    largest = warp_reduce<true>(thread, largest);
    for (int expert = lane; expert < routing.experts; expert += kWarp) total += expf(logits[expert] - largest);
    total = warp_reduce(thread, total);
  }
  const auto score = [&](int expert) {
    return routing.sigmoid ? sigmoid(logits[expert]) : expf(logits[expert] - largest) / total;
  };
  // As unsigned numbers, ranks have an order even with a damaged model's NaN. Zero marks an expert that is taken.
  for (int expert = lane; expert < routing.experts; expert += kWarp) {
    const uint32_t bits = bits_of(score(expert) + (job.bias != nullptr ? job.bias[expert] : 0));
    ranks[expert] = from_bits(bits == ~0U ? 1 : bits >> 31 != 0 ? ~bits : bits | 1U << 31);
  }
  int mine = 0;
  for (int place = 0; place < routing.used; ++place) {
    uint32_t best = 0, at = 0;
    for (int expert = lane; expert < routing.experts; expert += kWarp) {
      if (bits_of(ranks[expert]) > best) best = bits_of(ranks[at = expert]);
    }
    const uint32_t top = thread.warp_max(best);
    const int chosen = static_cast<int>(~thread.warp_max(best == top ? ~at : 0));
    if (chosen % kWarp == lane) ranks[chosen] = 0;
    if (place == lane) mine = chosen;
  }
  const float weight = lane < routing.used ? score(mine) : 0;
  return {mine, routing.weight(weight, warp_reduce(thread, weight))};
}

template <class Thread>
LFM_DEVICE void run(const Route& job, Thread& thread) {
  const Choice choice = choose_experts(job, thread.block_x, thread.shared, thread);
  if (thread.index < job.routing.used) job.choices[thread.block_x * job.routing.used + thread.index] = choice;
}

template <class Thread>
LFM_DEVICE void run(const Combine& job, Thread& thread) {
  const int64_t column = thread.block_x * Combine::kThreads + thread.index, width = job.width;
  if (column >= width) return;
  float sum = 0;
  for (int choice = thread.block_y * job.used; choice < (thread.block_y + 1) * job.used; ++choice)
    sum += job.choices[choice].weight * job.results[job.row_of_choice[choice] * width + column];
  merge(sum, job.output, thread.block_y * width + column, static_cast<int>(column));
}

}  // namespace lfm::cuda
