// How far back each layer's convolution really looks. The one ledger that reads values.
#pragma once

#include <optional>
#include <vector>

#include "lib/ledger/inventory.h"

namespace lfm {

struct TapEntry {
  int layer = 0;
  /// Each tap's share of the squared weights, over all channels; the first multiplies the current token. Empty where
  /// the taps are all zero or not finite.
  std::vector<double> energy_by_lag;
  std::optional<double> mean_lag;
};

/// One entry for each layer that has a convolution. Reads the taps and nothing else.
std::vector<TapEntry> measure_taps(const Inventory& inventory);

}  // namespace lfm
