// Converts a model to one or more outputs, from one read of its weights.
#pragma once

#include <filesystem>
#include <vector>

#include "lib/convert/artifact.h"
#include "lib/convert/calibration.h"
#include "lib/support/progress.h"
#include "lib/verify/report.h"

namespace lfm {

struct ConvertOptions {
  /// With several recipes, each one's name takes the place of "{type}" or else is added to the stem.
  std::filesystem::path output;
  std::vector<Recipe> recipes;
  Packaging packaging;
  bool replace = false;
  bool verify = false;  ///< Outputs get their names only if they all pass against the source.
  int threads = 0;
  Device device = Device::Cpu;  ///< Where calibration and verification run the model.
  std::optional<CalibrationOptions> calibration;
  SourcePtr imatrix;  ///< One of llama.cpp's, or null.
};

/// Everything that a conversion will write.
struct Conversion {
  std::vector<Artifact> artifacts;
  /// Sizes may still shrink: values decide how well a bundle compresses, whether a stored head is needed, and
  /// which types calibration chooses.
  bool estimated = false;
};

/// Reads no weights.
Conversion plan_conversion(const Checkpoint& source, const Model& model, const ConvertOptions& options);

struct Converted {
  std::vector<Artifact> artifacts;
  std::vector<uint64_t> bytes;  ///< Of each artifact, as written.
  bool resumed = false;
  std::optional<CalibrationReport> calibration;
  std::vector<Verification> verifications;
  bool rejected = false;  ///< An output failed verification, so none was kept.
};

/// Either every output is written whole, or none gets its name. A remote source with a revision or an ETag leaves
/// hidden partial files when it is interrupted, and the same call carries on from them.
Converted convert(const Checkpoint& source, Model model, const ConvertOptions& options, const Progress& progress = {});

}  // namespace lfm
