// Shares out a budget of bytes among the matrices.
#pragma once

#include <map>
#include <vector>

#include "lib/calibrate/activity.h"

namespace lfm {

struct TypeOption {
  Type type;
  uint64_t bytes;
  double loss;  ///< The mean KL that this matrix alone would cause in this type.
};

/// Each list runs from the smallest type to the largest.
using TypeOptions = std::map<WeightKey, std::vector<TypeOption>>;
using Types = std::map<WeightKey, Type>;

/// The types worth trying for rows of this length. None if no block fits it.
std::vector<Type> candidate_types(int64_t row_length);

/// Starts from the smallest types, and keeps making the change that saves most loss for its bytes and still fits.
Types allocate(const TypeOptions& options, uint64_t budget);

}  // namespace lfm
