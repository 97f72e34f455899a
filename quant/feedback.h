// Rounding in which each value's error is made up for by the values that are rounded after it, as in GPTQ.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "quant/types.h"

namespace lfm {

/// Rows are rounded in pieces of at most this many columns: one K-quant block, or eight small ones.
inline constexpr int64_t kFeedbackColumns = 256;

/// How the errors of a piece's columns bear on one another.
struct Feedback {
  /// What the square of a column's error costs once the later columns have made up for it.
  std::vector<float> weights;
  /// A square: entry [i][j], for j after i, is what column j loses for each unit that column i was rounded down.
  std::vector<float> carry;
};

/// `values` holds rows of as many columns as `feedback` has. Each group's scale is chosen by what the rounding really
/// costs with it. Returns that cost, summed. `type` is a block type that has an encoder.
double encode_with_feedback(Type type, const Feedback& feedback, std::span<const float> values,
                            std::span<std::byte> bytes);

}  // namespace lfm
