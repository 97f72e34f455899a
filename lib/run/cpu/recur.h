// The heads of a recurrent mixer. lib/run/recurrence.h has the method.
#pragma once

#include "lib/run/cpu/buffer.h"
#include "lib/run/recurrence.h"

namespace lfm::cpu {

/// Takes the heads from `first` to `end`, counted group by group, through `tokens` tokens that start at `position`.
/// `batch.memory` is aligned for vectors.
void recur(const RecurrentBatch& batch, int32_t first, int32_t end, int64_t position, int64_t tokens,
           Buffer<float>& scratch);

}  // namespace lfm::cpu
