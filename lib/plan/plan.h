// Each output tensor's name, type and size, from headers alone.
#pragma once

#include <vector>

#include "lib/model/model.h"
#include "lib/plan/recipe.h"

namespace lfm {

struct PlannedTensor {
  /// What to read, under its name in the output.
  Weight source;
  Encoding encoding;
  /// What the recipe asked for. It differs from the encoding's type where rows do not fit its blocks.
  Type wanted;

  /// The name, type, shape and size that will be written. It cannot be read.
  Tensor output() const;
  bool is_copied() const { return source.tensor.type == encoding.type; }
  bool is_requantized() const;
};

uint64_t bytes_of(std::span<const PlannedTensor> tensors);

struct Plan {
  Recipe recipe;
  Container container;
  /// The model as the container holds it. Its weights are in `tensors`.
  Model model;
  std::vector<PlannedTensor> tensors;
  /// A GGUF's vision tower, for a file of its own. Other containers have it among `tensors`.
  std::vector<PlannedTensor> projector;

  uint64_t tensor_bytes() const { return bytes_of(tensors); }
  int64_t parameters() const;
  /// GGUF's label for the mix: the recipe's own, or else that of the one float type that all matrices have.
  std::optional<uint32_t> file_type() const;
};

/// For the matrices of a vision tower: the recipe's `vision` rule, or else its default, with Q8_0 for any block type.
Rule vision_rule(const Recipe& recipe);

Plan make_plan(Model model, const Recipe& recipe, Container container);

}  // namespace lfm
