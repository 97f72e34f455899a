// Any model's tensors, gathered into items and sorted into parts. Nothing here knows a family, and nothing is
// refused: what fits no rule is `Part::Unclassified`.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/tensor.h"
#include "lib/ledger/hints.h"
#include "lib/ledger/names.h"

namespace lfm {

/// One matrix or vector with the scales that it is stored with. A layer's experts make one item for each job.
struct Item : Placement {
  std::string module;                                 ///< "model.layers.2.feed_forward.experts.*.w1"
  Tensor tensor;                                      ///< The one that holds the values; of experts, one of them.
  int64_t copies = 0;                                 ///< How many such tensors there are.
  int64_t elements = 0;                               ///< Stored in them.
  std::optional<int64_t> parameters;                  ///< Nothing if they are packed in a way that we do not know.
  int64_t bytes = 0;                                  ///< With the overhead.
  int64_t overhead_elements = 0, overhead_bytes = 0;  ///< Scales, zero points and the like.
  std::string format;                                 ///< "Q4_K", or a packing such as "GPTQ/AWQ 4-bit".
};

struct Inventory {
  std::vector<Item> items;
  /// Of each layer of the language model, indices into `items`.
  std::vector<std::vector<size_t>> layers;
  int64_t tensor_count = 0;
  /// Whether the token embedding is the head as well.
  bool tied_head = false;
  /// Why this is not one whole decoder, if it is not.
  std::string incomplete;
};

Inventory take_inventory(std::span<const Tensor> tensors, const Hints& hints);

}  // namespace lfm
