// A first pass over part of the text, which settles what must be known before anything is rounded.
#pragma once

#include "lib/calibrate/allocate.h"
#include "lib/calibrate/text.h"
#include "lib/run/backend.h"

namespace lfm {

struct SurveyOptions {
  /// Whether to measure what each matrix loses in each type. That takes most of the time.
  bool sensitivities = true;
  /// Takes the place of what is observed, in choosing factors. May be null.
  const Activities* imatrix = nullptr;
};

struct Survey {
  std::string calibration;  ///< The record of the factors that even out the channels.
  TypeOptions options;
};

/// Sensitivity is measured forwards: a few short windows meet one step rounded and all else as it is, and their logits
/// are compared with the source's. The step's matrices share that loss by how far each moves its result. All those
/// copies of the windows go through the model together, a layer at a time.
Survey survey(const Model& model, const Windows& windows, const SurveyOptions& options, Compute compute,
              const Progress& progress);

}  // namespace lfm
