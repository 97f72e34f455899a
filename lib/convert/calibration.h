// Calibration as part of a conversion: it turns a model and its recipes into rounded models that only need copying.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/output_file.h"
#include "lib/calibrate/activity.h"
#include "lib/plan/plan.h"
#include "lib/run/backend.h"

namespace lfm {

struct CalibrationOptions {
  SourcePtr text;  ///< Null for the built-in text.
  int64_t most_tokens = 32768;
  /// A preset normally gives only the size, and measurement the types. A recipe file always keeps its types.
  bool keep_types = false;
  std::optional<uint64_t> size;  ///< Of each output, in place of its preset's.
  bool makes_imatrix = false;
};

/// How many tokens the routed experts saw.
struct Coverage {
  int64_t experts = 0, unseen = 0, thin = 0, fewest_tokens = 0;
};

struct CalibrationReport {
  int64_t tokens = 0, windows = 0;
  double survey_seconds = 0, fit_seconds = 0;
  Coverage coverage;
  std::vector<Recipe> recipes;  ///< For each output, with the types that it got.
  std::string imatrix;          ///< The content of an imatrix file for the source, if one was asked for.
};

struct CalibratedOutput {
  Model model;
  Recipe recipe;
};

/// One output to calibrate for.
struct CalibrationTarget {
  Recipe recipe;
  Container container;
  /// The size of the file or files that a model and a recipe would give.
  std::function<uint64_t(const Model&, const Recipe&)> bytes_of;
};

/// Throws for a target that calibration cannot serve, from headers alone.
void require_calibratable(const Model& model, const CalibrationTarget& target, const CalibrationOptions& options);

/// The rounded matrices wait in `spill`, which must outlive the result. `imatrix` may be null.
std::vector<CalibratedOutput> calibrate(const Checkpoint& source, Model model,
                                        std::span<const CalibrationTarget> targets, const CalibrationOptions& options,
                                        const Activities* imatrix, const OutputFile& spill, Compute compute,
                                        const Progress& progress, CalibrationReport& report);

}  // namespace lfm
