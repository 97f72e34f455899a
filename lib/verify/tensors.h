// The stage that compares every weight with the source's.
#pragma once

#include "lib/model/model.h"
#include "lib/support/progress.h"
#include "lib/support/thread_pool.h"
#include "lib/verify/report.h"

namespace lfm {

/// `source` comes from `arranged_like`. Each tensor, and each block of it, is held to what rounding it here loses.
std::vector<TensorError> compare_tensors(const Model& source, const Model& file, ThreadPool& pool,
                                         const Progress& progress, Stage& stage);

}  // namespace lfm
