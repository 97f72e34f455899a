// What differs between two models, in the same container or not.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/json.h"
#include "lib/model/checkpoint.h"
#include "lib/support/progress.h"

namespace lfm {

enum class Change { Added, Removed, Changed, Moved };

std::string_view name_of(Change change);

struct KeyChange {
  Change change;
  std::string key;            ///< Dotted. For a move, the old one.
  std::string moved_to;       ///< The value may have changed as well.
  std::string before, after;  ///< JSON text, or empty.

  bool operator==(const KeyChange&) const = default;
};

/// Sorted by key. A key that vanishes while one of the same name appears elsewhere has moved.
std::vector<KeyChange> diff_keys(const Json& before, const Json& after);

struct TensorChange {
  Change change;
  std::string name;
  std::string before, after;  ///< "BF16 [2048, 512]", or empty.
};

struct ValueChange {
  std::string name;
  /// The norm of the difference over the norm of the first tensor. Nothing where the bytes differ but the type has no
  /// decoder, or where the values that differ are not finite.
  std::optional<double> relative_error, max_error;
};

struct Difference {
  std::vector<KeyChange> keys;
  std::vector<TensorChange> tensors;
  int64_t tensors_in_both = 0;
  /// Only the tensors whose values differ, the largest error first.
  std::vector<ValueChange> values;
  int64_t values_compared = 0;
  /// A phrase for each difference.
  std::vector<std::string> tokenizer, chat_template;
  /// How the two were compared, and what could not be.
  std::vector<std::string> notes;

  bool any() const;
};

struct DiffOptions {
  bool values = false;
  int threads = 0;
  Progress progress;
};

/// Tensors are matched by their stored names, or by their roles where names differ and both families are known.
Difference diff_models(const Checkpoint& a, const Checkpoint& b, const DiffOptions& options = {});

}  // namespace lfm
