// What `convert` prints.
#pragma once

#include "lib/convert/convert.h"

namespace lfm::cli {

Json describe(const Artifact& artifact, uint64_t bytes, bool list_tensors);
void print_plan(const Artifact& artifact, bool list_tensors);
void print_types_by_role(const Artifact& artifact);
void warn_of_requantizing(const std::vector<Artifact>& artifacts, bool calibrated);
void warn_of_unused_imatrix(const std::vector<Artifact>& artifacts);

Json calibration_json(const CalibrationReport& report);
void print_calibration(const CalibrationReport& report);

}  // namespace lfm::cli
