// Finds, reads and replaces the weights that calibration works on.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "lib/calibrate/activity.h"
#include "lib/calibrate/dense.h"

namespace lfm {

/// Tells apart the inputs of one kind: each expert has its own, and all other matrices share one.
inline constexpr int32_t kShared = -1;

/// The quantizable weights of a layer that multiply `input`. A tied embedding counts, as the head.
std::vector<Weight> weights_reading(const Model& model, int layer, Input input);

/// Adds observed rows to the activity of each weight that reads them. `weights` is as for `Activity::add`.
void add_activity(const Model& model, int layer, Input input, int32_t expert, std::span<const float> rows,
                  std::span<const float> weights, Activities& activities);

/// Rows of a tensor. Throws if they are not finite.
Dense read_rows(const Tensor& tensor, int64_t first, int64_t count, ThreadPool& pool);

/// Consecutive rows of one matrix, and the place for their new bytes.
struct WeightRows {
  int32_t expert;  ///< `kShared` unless the weight stacks experts.
  int64_t first;   ///< Counted from the start of that expert.
  Dense values;
  MutableBytes bytes;
};

/// The weight as a tensor of `type` in memory. `encode` gets all its rows in order, some at a time.
Tensor rewritten(const Weight& weight, Type type, ThreadPool& pool, const std::function<void(WeightRows)>& encode);

/// The model with a layer read into memory. Mapped instead, every layer would stay resident after its turn.
Model with_layer_read(Model model, int layer);

void replace(Model& model, int layer, Role role, const Tensor& tensor);

}  // namespace lfm
