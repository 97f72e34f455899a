#include "lib/ledger/taps.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/error.h"
#include "formats/limits.h"
#include "lib/ledger/layers.h"
#include "lib/support/thread_pool.h"

namespace lfm {
namespace {

TapEntry measure(int layer, std::span<const Item* const> convolutions) {
  std::vector<double> energy;
  for (const Item* item : convolutions) {
    const Tensor& tensor = item->tensor;
    if (item->overhead_bytes > 0 || item->elements > limits::kTapValues) {
      throw Error(tensor.source->name(), "the taps in " + tensor.name + " are packed, or too many", "Leave out --taps");
    }
    const std::vector<float> values = tensor.read_floats();
    const auto kernel = static_cast<size_t>(kernel_size(tensor));
    energy.resize(std::max(energy.size(), kernel));
    for (size_t i = 0; i < values.size(); ++i) energy[kernel - 1 - i % kernel] += double{values[i]} * values[i];
  }
  const double total = std::accumulate(energy.begin(), energy.end(), 0.0);
  if (!std::isfinite(total) || total == 0) return {layer, {}, {}};
  double mean_lag = 0;
  for (size_t lag = 0; lag < energy.size(); ++lag) {
    energy[lag] /= total;
    mean_lag += static_cast<double>(lag) * energy[lag];
  }
  return {layer, std::move(energy), mean_lag};
}

}  // namespace

std::vector<TapEntry> measure_taps(const Inventory& inventory) {
  std::vector<std::vector<const Item*>> layers;
  for (const std::vector<size_t>& layer : inventory.layers) {
    std::vector<const Item*> found;
    for (const size_t i : layer) {
      if (inventory.items[i].job == Job::Taps && inventory.items[i].elements > 0) found.push_back(&inventory.items[i]);
    }
    if (!found.empty()) layers.push_back(std::move(found));
  }
  std::vector<TapEntry> entries(layers.size());
  // The reads are small, so a remote file costs latency alone: more threads than cores hide it.
  ThreadPool(std::clamp(static_cast<int>(layers.size()), 1, 16)).for_each(std::ssize(layers), [&](int64_t i, int) {
    entries[i] = measure(*layers[i].front()->layer, layers[i]);
  });
  return entries;
}

}  // namespace lfm
