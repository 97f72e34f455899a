#pragma once

#include <cstdint>

namespace lfm {

/// Calls `visit(first, size)` for the fewest batches of at most `most` that cover `count` items. They are of nearly
/// equal size, because a short last one would be slow.
template <class Visit>
void in_even_batches(int64_t count, int64_t most, const Visit& visit) {
  const int64_t batches = (count + most - 1) / most;
  for (int64_t i = 0; i < batches; ++i) {
    const int64_t first = count * i / batches;
    visit(first, count * (i + 1) / batches - first);
  }
}

}  // namespace lfm
