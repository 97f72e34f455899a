// Rounds a matrix so that its outputs, not its weights, change least.
#pragma once

#include <vector>

#include "lib/calibrate/dense.h"
#include "quant/feedback.h"

namespace lfm {

/// The cost E H Eᵀ of an error E in a row, where H holds the inputs' second moments. H is kept as U D Uᵀ, with D in
/// blocks of `kFeedbackColumns` and U upper triangular: U carries errors between blocks, and D within them.
class Metric {
 public:
  /// Plain squared error.
  explicit Metric(int64_t columns);
  /// `products` is XᵀX over `tokens` inputs, on and below the diagonal. The fewer those are, the less of it is trusted,
  /// down to plain squared error for none.
  /// `plain_share` adds that much plain squared error, for the median column's moment.
  Metric(Dense products, int64_t columns, int64_t tokens, float plain_share, ThreadPool& pool);

  /// Asks that the outputs move by R.
  struct Pull {
    Dense misses;  ///< RᵀX. Empty for none.
    float most;    ///< No row moves further than this share of its size.
  };

  /// Rounds `weights` into `bytes`, and returns the cost.
  double fit(const Dense& weights, Pull pull, Type type, std::span<std::byte> bytes, ThreadPool& pool) const;

 private:
  struct Block {
    int64_t first, count;
    Feedback feedback;
    Dense root;  ///< D⁻¹ = rootᵀ root
  };

  /// Turns RᵀX into the change that it asks of each block, given that the blocks before it are final.
  void solve(Dense& pull, ThreadPool& pool) const;

  std::vector<Block> blocks_;
  Dense carry_;  ///< Uᵀ, below the diagonal blocks. Empty for plain squared error.
};

}  // namespace lfm
