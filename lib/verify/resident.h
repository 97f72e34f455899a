// Verifying and calibrating read a model several times, so a remote one is fetched once and held, where there is room.
#pragma once

#include "lib/model/model.h"
#include "lib/support/progress.h"

namespace lfm {

/// Whether the weights take less than `share` of this machine's memory.
bool fits_in_memory(const Model& model, double share);

/// Keeps the checkpoint's remote weight files in memory for as long as they are open, unless they would take over a
/// third of it.
void hold_remote_files(const Checkpoint& checkpoint, const Progress& progress);

}  // namespace lfm
