// The second moments of what a matrix multiplies.
#pragma once

#include <span>
#include <vector>

#include "lib/calibrate/dense.h"

namespace lfm {

/// Gives each token its weight. A few, such as a sequence's first, have inputs hundreds of times the usual size, and
/// would otherwise be all that a matrix is fitted to.
class TokenWeigher {
 public:
  std::vector<float> weigh(std::span<const float> rows, int64_t columns);

 private:
  double log_sum_ = 0, count_ = 0;
};

class Moments {
 public:
  /// `misses` has a row for each token too, or is empty: what its result, or the input itself, lacks of the source's.
  void add(std::span<const float> rows, int64_t columns, std::span<const float> misses, ThreadPool& pool);

  struct Sums {
    int64_t tokens = 0;
    Dense products;  ///< XᵀX, on and below the diagonal.
    Dense misses;    ///< missesᵀX
  };
  Sums finish(ThreadPool& pool) &&;

 private:
  void flush(ThreadPool& pool);

  TokenWeigher weigher_, miss_weigher_;
  /// Rows wait here, since each addition to the sums passes over all of them.
  Dense rows_, misses_;
  Sums sums_;
};

}  // namespace lfm
