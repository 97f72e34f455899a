// Factors that move from one tensor to the matrices after it, and leave the model's function as it is.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "lib/model/model.h"

namespace lfm {

/// Where a calibrated file keeps its record. docs/calibration.md has the format.
inline constexpr const char* kCalibrationKey = "lfmtool.calibration";
inline constexpr const char* kCalibrationAsset = "lfmtool_calibration.txt";

/// Channels that one tensor makes, a row or a value for each, and that reach some matrices through nothing but sums
/// and products within each channel.
struct Junction {
  int layer;
  Role producer;
  Input input;
  int64_t channels;

  bool feeds(const Weight& weight) const;
  /// The channel that a column of such a weight meets.
  int64_t channel_of(const Settings& settings, int64_t expert, int64_t column) const;
};

std::vector<Junction> junctions_of(const Model& model);

/// The producer is divided by each channel's factor, and the columns that it feeds are multiplied.
struct Rescaling {
  Junction junction;
  std::vector<float> factors;
};

/// Rounds each factor to the nearest that a record can hold.
std::string write_calibration(const Model& model, std::span<const Rescaling> rescalings);
/// Throws if the record does not fit the model.
std::vector<Rescaling> read_calibration(const Model& model, const std::string& record);

/// The model under `record` in place of its own. An empty one gives the original scales. Only views are made.
Model with_calibration(Model model, const std::string& record);

/// How far calibration may move a row on purpose, to make up for other matrices, as a share of its size: about what
/// rounding loses on average, over the weights that `type_of` gives a block type. `verify` allows for that much.
double calibration_leeway(const Model& model, const std::function<Type(const Weight&)>& type_of);

}  // namespace lfm
