// The few settings that shapes cannot tell, from a config.json or GGUF metadata of any family.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/json.h"

namespace lfm {

struct Checkpoint;
class GgufMetadata;

/// Tolerant: a value of an unexpected kind counts as absent. Each getter takes the first of `keys` that is present.
class Hints {
 public:
  using Keys = std::initializer_list<const char*>;

  /// The language model's own section, such as `text_config`, is laid over the top level.
  explicit Hints(const Json& config);
  /// Keys lose their architecture prefix: "attention.head_count".
  explicit Hints(const GgufMetadata& metadata);
  static Hints of(const Checkpoint& checkpoint);

  /// True for weights that come without a config.
  bool empty() const;
  /// `model_type` or `general.architecture`.
  std::string family() const { return text({"model_type", "general.architecture"}).value_or(""); }

  /// The model gives vectors, and so has no head even where the config ties one.
  bool gives_embeddings() const;

  /// Where the value is a list with an entry for each layer, `layer` picks one. Counts lie in [0, 2^31).
  std::optional<int64_t> count(Keys keys, std::optional<int> layer = {}) const;
  std::optional<bool> flag(Keys keys, std::optional<int> layer = {}) const;
  std::optional<std::string> text(Keys keys, std::optional<int> layer = {}) const;

  /// The width of a packed value in `module`, from `quantization_config` or MLX's `quantization`.
  std::optional<int64_t> packed_bits(const std::string& module) const;

 private:
  const Json* find(const char* key, std::optional<int> layer) const;

  std::shared_ptr<const Json> values_;
};

}  // namespace lfm
