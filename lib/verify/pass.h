// One teacher-forced run over a text, a layer at a time, so that only one layer's weights need be in memory.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lib/run/backend.h"

namespace lfm {

/// Windows of tokens that are each run from an empty state.
struct Corpus {
  std::vector<std::vector<TokenId>> windows;
  /// A position is scored if it is at least this far into its window, and a token follows it.
  int64_t skip = 0;

  /// The token after each scored position.
  std::vector<TokenId> targets() const;
};

class Pass {
 public:
  /// Throws if the model has no row for one of the tokens. The pool outlives the pass.
  Pass(const Model& model, const Corpus& corpus, Compute compute, std::string_view stage, const Progress& progress);

  int64_t vocabulary() const { return head_->settings.vocabulary; }
  /// A row for each of `count` scored positions. Only hidden states are kept, so each call applies the head anew.
  std::vector<float> logits(int64_t first, int64_t count) const;

  /// For the embedding and then each layer, the mean relative distance of sampled hidden states from `source`'s.
  std::vector<double> drift_from(const Pass& source) const;

 private:
  std::unique_ptr<const Program> head_;
  std::unique_ptr<Backend> backend_;
  std::vector<float> hidden_;
  std::vector<std::vector<float>> samples_;
};

/// |found - right| / |right|
double relative_distance(std::span<const float> right, std::span<const float> found);

}  // namespace lfm
