// Which columns of a matrix deserve more of the encoder's care, told from its weights alone.
#pragma once

#include <vector>

#include "formats/tensor.h"
#include "lib/calibrate/activity.h"

namespace lfm {

/// A few channels of the residual stream carry most of its energy, and training leaves small weights in the columns
/// that read them. So a column counts for more the smaller it is than the median one. docs/convert.md has the effect.
///
/// `rows` are some of `tensor`'s, as stored. One value for each column, or none for a role that shows no such pattern.
std::vector<float> guess_importance(Role role, const Tensor& tensor, Bytes rows);

/// For the rows of `weight` from `first_row` on, which are one expert's. Empty if `imatrix` says nothing of them.
std::vector<float> measured_importance(const Activities& imatrix, const Weight& weight, int64_t first_row);

}  // namespace lfm
