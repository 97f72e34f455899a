// The stage that covers a vision tower.
#pragma once

#include "lib/model/vision.h"
#include "lib/support/progress.h"
#include "lib/verify/report.h"

namespace lfm {

/// Compares the settings, the tensors and the rows that a built-in picture gives. Without a `source`, the rows have
/// only to be finite. `file` is null if it has no tower. Fills `result.vision`, which must be there.
void verify_vision(const Vision* source, const Vision* file, ThreadPool& pool, const Progress& progress,
                   Verification& result);

}  // namespace lfm
