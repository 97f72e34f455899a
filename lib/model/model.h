// A checkpoint understood strictly: a known family, its settings, and every tensor bound to a role.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/model/checkpoint.h"
#include "lib/model/family.h"
#include "lib/text/vocabulary.h"

namespace lfm {

struct Vision;

struct Weight {
  Role role;
  int layer;
  /// In the shape that `shape_of` gives, whatever form the file has. FP8 scales and `TensorName::map` are applied.
  Tensor tensor;
  /// The type in the file. `tensor` is float32 instead where its values are computed from the stored ones.
  Type stored = tensor.type;
  /// Where experts stand apart, which one this is.
  int64_t expert = 0;
};

struct Model {
  std::string where;
  const Family* family = nullptr;
  Settings settings;
  std::vector<Origin> origins;
  /// Sorted by layer. There is no `Role::Head` where the embedding serves as the head. A draft has neither.
  std::vector<Weight> weights;
  /// The rows of Q and K put each rotary pair side by side, not half a head apart.
  bool pairs_adjacent = false;
  /// The heads of a delta rule go through all groups in turn, where transformers keeps each group's heads together.
  bool heads_tiled = false;
  /// Empty if the model writes text. Otherwise a sentence with the evidence, and what the model is instead.
  std::string why_no_text;
  /// Empty unless the weights were calibrated: see rescale.h.
  std::string calibration;
  /// Null for a model that takes no images, and for a GGUF until `attach_projector`.
  std::shared_ptr<const Vision> vision;

  const Tensor* find(Role role, int layer = kNoLayer) const;
  const Tensor& head() const { return *find(find(Role::Head) ? Role::Head : Role::Embedding); }
  const Origin& origin_of(SettingField field) const;
  /// As "hidden_size = 2048", saying so if that is a default.
  std::string explain(SettingField field) const;
};

/// Throws unless the model writes text. `consequence` ends the sentence, as in "it cannot be run".
void require_text_model(const Model& model, std::string_view consequence, const std::string& fix);

/// Reads headers and the config only. Gives nothing if it added an error to `findings`.
std::optional<Model> describe_model(const Checkpoint& checkpoint, Findings& findings);

/// Throws the first error.
Model describe_model(const Checkpoint& checkpoint);

Vocabulary load_vocabulary(const Checkpoint& checkpoint);

/// The error for a `name` that no family has in its field `key`.
Error unknown_family(const std::string& where, const std::string& name, std::string_view Family::* key);

}  // namespace lfm
