// The layer map: what each layer mixes tokens with, what it must remember, and what its feed-forward is.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/ledger/inventory.h"

namespace lfm {

struct LayerEntry {
  /// "attention", "sliding attention", "latent attention", "conv", "gated deltanet", "mamba", "mamba2", "unknown", two
  /// of them joined by " + ", or empty.
  std::string mixer;
  /// "dense", "routed", "routed + shared" and so on, or empty.
  std::string feed_forward;
  std::optional<int64_t> parameters, mixer_parameters, feed_forward_parameters;
  std::optional<int64_t> experts, experts_per_token;

  int64_t kv_values = 0;  ///< Cached for each token.
  std::optional<int64_t> window;
  int64_t conv_state_bytes = 0, recurrent_state_bytes = 0;

  /// Why the layer's cache, or the share of it that a token uses, cannot be known. Empty if it can.
  std::string cache_unknown, active_unknown;
};

std::vector<LayerEntry> map_layers(const Inventory& inventory, const Hints& hints);

/// The longest context that the model is made for, if it says.
std::optional<int64_t> trained_context(const Hints& hints);

/// How many tokens a convolution's `taps` span.
int64_t kernel_size(const Tensor& taps);

}  // namespace lfm
