// The memory that a running model needs besides its weights.
#pragma once

#include <optional>

#include "lib/ledger/ledger.h"
#include "quant/types.h"

namespace lfm {

struct CacheOptions {
  int64_t context = 4096;
  int64_t batch = 1;
  Type kv_type = Type::F16;
};

/// `total_bytes` is batch × (context × bytes_per_token + fixed_bytes).
struct CacheLedger {
  /// Of one sequence.
  int64_t bytes_per_token = 0;  ///< Of the layers without a window.
  int64_t window_bytes = 0, conv_state_bytes = 0, recurrent_state_bytes = 0;
  int64_t fixed_bytes = 0;  ///< The three together.

  /// Of the whole batch.
  int64_t kv_bytes = 0;  ///< Keys and values, in windows too.
  int64_t total_bytes = 0;
  int64_t fully_allocated_bytes = 0;  ///< The total where windowed layers get the whole context, as in some runtimes.
  /// Keys and values if every mixer were the model's own full attention. Nothing if it has no attention.
  std::optional<int64_t> all_attention_bytes;
};

/// Nothing if `ledger.cache_unknown` gives a reason.
std::optional<CacheLedger> cache_ledger(const Ledger& ledger, const CacheOptions& options);

/// The longest context, up to `options.context`, whose cache takes at most `bytes`. Zero if none does.
std::optional<int64_t> longest_context(const Ledger& ledger, CacheOptions options, int64_t bytes);

}  // namespace lfm
