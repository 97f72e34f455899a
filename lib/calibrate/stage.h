// One layer of a model, or its head, ready to run over the windows of a text.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "lib/calibrate/activity.h"
#include "lib/calibrate/dense.h"
#include "lib/calibrate/text.h"
#include "lib/run/backend.h"

namespace lfm {

/// The hidden rows of each window.
using States = std::vector<std::vector<float>>;

States embed(const Model& model, const Windows& windows, Compute compute);

/// The two steps of a layer, and the two kinds of input in each.
struct StepInputs {
  size_t step;
  Input normed, inner;
};
inline constexpr StepInputs kStepInputs[] = {{0, Input::MixerNorm, Input::MixerInner},
                                             {1, Input::FeedForwardNorm, Input::FeedForwardInner}};

/// Tells apart the inputs of one kind: each expert has its own, and all other matrices share one.
inline constexpr int32_t kShared = -1;

class Stage {
 public:
  /// Sees each distinct input of a batch once.
  using Observer = std::function<void(Input input, int32_t expert, std::span<const float> rows, int64_t columns)>;

  /// `kNoLayer` is the head.
  Stage(const Model& model, int layer, Compute compute);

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

/// The quantizable weights of a layer that multiply `input`. A tied embedding counts, as the head.
std::vector<Weight> weights_reading(const Model& model, int layer, Input input);

/// Adds observed rows to the activity of each weight that reads them. `weights` is as for `Activity::add`.
void add_activity(const Model& model, int layer, Input input, int32_t expert, std::span<const float> rows,
                  std::span<const float> weights, Activities& activities);

/// Rows of a tensor. Throws if they are not finite.
Dense read_rows(const Tensor& tensor, int64_t first, int64_t count, ThreadPool& pool);

/// A tensor in memory with the name and shape of `like`. `fill` writes its bytes.
Tensor make_tensor(const Tensor& like, Type type, const std::function<void(MutableBytes)>& fill);

/// The model with a layer read into memory. Mapped instead, every layer would stay resident after its turn.
Model with_layer_read(Model model, int layer);

void replace(Model& model, int layer, Role role, const Tensor& tensor);

}  // namespace lfm
