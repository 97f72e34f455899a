// One layer of a model, or its head, ready to run over the windows of a text.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lib/calibrate/weights.h"
#include "lib/run/backend.h"
#include "lib/run/states.h"

namespace lfm {

/// The two steps of a layer, and the two kinds of input in each.
struct StepInputs {
  size_t step;
  Input normed, inner;
};
inline constexpr StepInputs kStepInputs[] = {{0, Input::MixerNorm, Input::MixerInner},
                                             {1, Input::FeedForwardNorm, Input::FeedForwardInner}};

class LayerRunner {
 public:
  /// Sees each distinct input of a batch once.
  using Observer = std::function<void(Input input, int32_t expert, std::span<const float> rows, int64_t columns)>;

  /// `kNoLayer` is the head.
  LayerRunner(const Model& model, int layer, Compute compute);

  /// A layer without a feed-forward has only the first.
  std::span<const StepInputs> steps() const { return std::span(kStepInputs).first(program_->steps.size()); }

  /// Throws if the result is not finite.
  void run(size_t step, std::vector<float>& state, const Observer& observer = {}) const;
  /// What a step's first matrices, or the head, multiply.
  std::vector<float> normed(size_t step, std::span<const float> state) const;
  std::vector<float> logits(std::span<const float> state) const;

  /// Whether the step adds its last matrix's product to the state as it is.
  bool adds_product(size_t step) const;

 private:
  std::unique_ptr<const Program> program_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace lfm
