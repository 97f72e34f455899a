// Parameters, active parameters, bits and bytes per token: the ledgers that need no choice of context.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "lib/ledger/inventory.h"
#include "lib/ledger/layers.h"

namespace lfm {

/// A count, or the reason why it cannot be known.
struct Figure {
  std::optional<int64_t> value;
  std::string reason;

  /// `value` unless there is a `reason`.
  static Figure unless(const std::string& reason, int64_t value) {
    return reason.empty() ? Figure{value, {}} : Figure{std::nullopt, reason};
  }
};

struct PartEntry {
  int64_t bytes = 0;
  Figure parameters;
  /// What one token uses. A tied embedding is stored under `Part::Embedding` and active under `Part::Head`.
  Figure active, active_bytes;
};

/// Weights that a quantization treats alike, such as "expert down".
struct RoleEntry {
  std::string name;
  Part part;
  std::optional<int64_t> parameters = 0;
  int64_t bytes = 0;
  std::set<std::string> formats;
};

/// Nothing without parameters.
std::optional<double> bits_per_weight(int64_t bytes, std::optional<int64_t> parameters);

struct Ledger {
  std::string family;
  Inventory inventory;
  std::vector<LayerEntry> layers;
  std::optional<int64_t> trained_context;
  /// Why no figure for the cache can be given, if none can.
  std::string cache_unknown;

  int64_t tensor_bytes = 0;
  int64_t stored_elements = 0, overhead_elements = 0, overhead_bytes = 0;
  /// `total` takes in towers and prediction layers; the other figures are the language model's.
  Figure total, language, active, active_without_head, weight_bytes_per_token;
  std::array<PartEntry, kPartCount> parts;
  std::vector<RoleEntry> roles;

  const PartEntry& operator[](Part part) const { return parts.at(static_cast<size_t>(part)); }
  /// The context that cache figures assume unless one is chosen.
  int64_t usual_context() const { return trained_context.value_or(4096); }
  /// Those that are stored or active.
  std::vector<Part> present_parts() const;
  std::optional<double> bits() const;
  /// Tokens per second, if reading the weights were all that took time.
  std::optional<double> speed_ceiling(double gigabytes_per_second) const;
};

/// Needs each tensor's name, type, shape and bytes, so it serves a planned file as well as a real one.
Ledger make_ledger(std::span<const Tensor> tensors, const Hints& hints);

/// The ledger with every matrix of the language model at the nominal width of `type`: plain arithmetic, for families
/// that no recipe knows.
Ledger with_uniform_type(const Ledger& ledger, const Hints& hints, Type type);

/// What a name such as "LFM2.5-24B-A2B" says of the model's size.
struct SizeClaim {
  std::string text;  ///< "24B-A2B"
  int64_t total = 0;
  std::optional<int64_t> active;
};
std::optional<SizeClaim> size_claim(std::string_view name);

}  // namespace lfm
