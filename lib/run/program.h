// A model lowered to plain data: a list of coarse steps that a backend interprets.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "lib/model/model.h"
#include "lib/run/recurrence.h"
#include "lib/support/progress.h"

namespace lfm {

/// Weights in their stored type: mapped from the file where possible.
struct Matrix {
  Type type = Type::F32;
  int64_t rows = 0, columns = 0;
  const std::byte* data = nullptr;
  /// What it is in its layer, for those who observe its inputs.
  Role role = Role::Head;
  int32_t expert = 0;

  uint64_t row_bytes() const { return bytes_for(type, columns); }
  uint64_t bytes() const { return rows * row_bytes(); }
};

/// Empty where the model has no such tensor.
using Vector = std::vector<float>;

struct AttentionStep {
  Matrix query, key, value, out;
  Vector query_bias, key_bias, value_bias, out_bias, query_norm, key_norm;
  std::optional<Matrix> head_gate;
  int64_t window = 0;  ///< How many positions a token sees, its own included. Zero is all.
};

/// Before the taps, value d of head h is multiplied by silu(silu(by_head[h]) * within_head[d]). After them comes
/// silu, then the factor `result`, and an RMS norm unless `norm` is empty.
struct OuterGates {
  Matrix by_head, within_head, result;
  Vector norm;
};

/// Without `outer`, `in` gives a factor for before the taps, one for after them, and the values.
struct ConvStep {
  Matrix in, out;
  Vector taps;  ///< [taps, channels]. The last tap meets the current token.
  std::optional<OuterGates> outer;
};

/// Filters its inputs through taps and silu, takes them through `Recurrence`, and gates and norms the result.
struct RecurrentStep {
  Recurrence shape;
  Matrix in, gate, step, out;
  std::optional<Matrix> rate;
  Vector taps, taps_bias, step_bias, decay, skip;
  /// If not empty, the queries and keys, which come first, get an RMS norm with this gain and `key_epsilon`.
  Vector key_gain;
  float key_epsilon = 0;
  /// The result is normed in runs of `norm_size` values. Under the delta rule that comes before the gate.
  Vector norm;
  int64_t norm_size = 0;
};

/// down(silu(gate x) * up x), or with an empty gate down(relu(up x)²)
struct DenseStep {
  Matrix gate, up, down;

  bool is_gated() const { return gate.rows > 0; }
};

/// An expert whose result is multiplied by the sigmoid of a router's one row.
struct SharedExpert {
  Matrix router;
  DenseStep expert;
};

struct RoutedStep {
  Matrix router;
  Vector expert_bias;
  std::vector<DenseStep> experts;
  std::optional<SharedExpert> shared;
};

/// Adds `operation(rms_norm(x) * norm)` to x, after another RMS norm if there is a `post_norm`.
struct Step {
  int layer;
  Vector norm, post_norm;
  std::variant<AttentionStep, ConvStep, RecurrentStep, DenseStep, RoutedStep> operation;
};

struct Program {
  std::string where;
  Settings settings;
  bool pairs_adjacent = false;
  Matrix embedding, head;
  Vector embedding_norm, final_norm;
  /// For each layer that was lowered, its mixer and then its feed-forward, if it has one.
  std::vector<Step> steps;
  /// Keeps the matrices' bytes alive.
  std::vector<std::shared_ptr<const void>> storage;

  /// The weights that generating one token reads.
  uint64_t bytes_per_token() const;
};

/// The part of a model to lower. A model that is larger than memory is run one such part at a time.
struct Slice {
  int first_layer = 0, end_layer = std::numeric_limits<int>::max();
  bool embedding = true, head = true;
};

/// Weights that cannot be mapped, such as remote or compressed ones, are read into memory.
Program lower(const Model& model, const Slice& slice = {}, const Progress& progress = {});

}  // namespace lfm
