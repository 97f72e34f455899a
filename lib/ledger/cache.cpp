#include "lib/ledger/cache.h"

#include <algorithm>

#include "formats/error.h"

namespace lfm {
namespace {

/// sum + a × b.
int64_t add_product(int64_t sum, int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, sum, &result)) {
    throw Error("--context and --batch", "the cache would be too large to count", "Choose smaller values");
  }
  return result;
}

}  // namespace

std::optional<CacheLedger> cache_ledger(const Ledger& ledger, const CacheOptions& options) {
  if (!ledger.cache_unknown.empty()) return std::nullopt;
  const TypeInfo& type = info(options.kv_type);
  CacheLedger cache;
  int64_t windowed_row_bytes = 0, full_row = 0, windowed_row = 0, mixers = 0;
  for (const LayerEntry& layer : ledger.layers) {
    const int64_t row = add_product(0, (layer.kv_values + type.block_values - 1) / type.block_values, type.block_bytes);
    if (layer.window) {
      cache.window_bytes = add_product(cache.window_bytes, row, std::min(*layer.window, options.context));
      windowed_row_bytes += row;
      windowed_row = std::max(windowed_row, row);
    } else {
      cache.bytes_per_token += row;
      full_row = std::max(full_row, row);
    }
    cache.conv_state_bytes += layer.conv_state_bytes;
    cache.recurrent_state_bytes = add_product(cache.recurrent_state_bytes, layer.recurrent_state_bytes, 1);
    mixers += layer.mixer.empty() ? 0 : 1;
  }
  const int64_t tokens = add_product(0, options.context, options.batch);
  const int64_t state = add_product(cache.conv_state_bytes, cache.recurrent_state_bytes, 1);
  const int64_t growing = add_product(0, cache.bytes_per_token, tokens);
  cache.fixed_bytes = add_product(state, cache.window_bytes, 1);
  cache.kv_bytes = add_product(growing, cache.window_bytes, options.batch);
  cache.total_bytes = add_product(growing, cache.fixed_bytes, options.batch);
  cache.fully_allocated_bytes = add_product(add_product(growing, windowed_row_bytes, tokens), state, options.batch);
  if (const int64_t row = full_row > 0 ? full_row : windowed_row; row > 0) {
    cache.all_attention_bytes = add_product(0, add_product(0, row, mixers), tokens);
  }
  return cache;
}

std::optional<int64_t> longest_context(const Ledger& ledger, CacheOptions options, int64_t bytes) {
  if (!ledger.cache_unknown.empty()) return std::nullopt;
  int64_t fits = 0;
  for (int64_t may_fit = options.context; fits < may_fit;) {
    options.context = may_fit - (may_fit - fits) / 2;
    if (cache_ledger(ledger, options)->total_bytes <= bytes) {
      fits = options.context;
    } else {
      may_fit = options.context - 1;
    }
  }
  return fits;
}

}  // namespace lfm
