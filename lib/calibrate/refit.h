// The main pass: each matrix is rounded to suit what the rounded layers before it really give it.
#pragma once

#include <functional>
#include <span>

#include "lib/calibrate/allocate.h"
#include "lib/calibrate/text.h"
#include "lib/run/backend.h"

namespace lfm {

/// Takes each finished matrix, with the index of the types that it was made for.
using Deliver = std::function<void(size_t output, const Weight& weight)>;

/// The source's matrices whose activity is wanted.
enum class Watch { All, ExpertDown };

/// Rounds `rescaled`, which computes what `source` does, once for each of `outputs`. Matrices that those do not list
/// stay as they are. Returns the activity that `watch` asks for.
Activities refit(const Model& source, const Model& rescaled, const Windows& windows, std::span<const Types> outputs,
                 const Deliver& deliver, Watch watch, Compute compute, const Progress& progress);

}  // namespace lfm
