// Verifying reads a model up to three times, so a remote one is fetched once and held, where there is room.
#pragma once

#include "lib/model/model.h"
#include "lib/support/progress.h"

namespace lfm {

/// Whether the weights take less than `share` of this machine's memory.
bool fits_in_memory(const Model& model, double share);

/// The model with its weights read into memory, or as it is if they would take over a third of that.
Model resident(Model model, const Progress& progress);

}  // namespace lfm
