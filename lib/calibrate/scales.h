#pragma once

#include <optional>

#include "lib/calibrate/activity.h"
#include "lib/model/rescale.h"
#include "lib/support/thread_pool.h"

namespace lfm {

/// Factors that give a junction's strong channels more of each block's levels, and that shrink their activations, which
/// runners round in blocks too. Nothing if no matrix there has been observed.
std::optional<Rescaling> choose_factors(const Model& model, const Junction& junction, const Activities& activities,
                                        ThreadPool& pool);

}  // namespace lfm
