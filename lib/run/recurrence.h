// What both backends know of a recurrent mixer: Gated DeltaNet, or Mamba2.
//
// A head keeps a matrix S of keys by values. For each token, S = decay * S + key × update, and the result is query · S.
// Under the delta rule the update is rate * (value - decay * key · S); otherwise it is step * value.
//
// S is formed only at the start of each chunk of positions. Within a chunk, a product with it is the decayed product
// with that stored matrix, plus a weighted sum of the chunk's updates. So decoding reads the state without writing it,
// and a prompt's products are those of small matrices. Chunks go by position and not by batch, which makes a token's
// arithmetic the same in any batch. The last two chunks are kept, so going back a few positions takes no work.
#pragma once

#include <cmath>
#include <cstdint>

#include "quant/host_device.h"

namespace lfm {

inline constexpr int32_t kChunk = 16;

struct Recurrence {
  int32_t heads, groups, key_size, value_size;
  bool delta_rule, heads_tiled;
  /// Where the parts start in a token's filtered channels.
  int32_t queries_at, keys_at, values_at;

  LFM_HOST_DEVICE int32_t channels() const { return 2 * groups * key_size + heads * value_size; }
  LFM_HOST_DEVICE int32_t group_of(int32_t head) const { return heads_tiled ? head % groups : head / (heads / groups); }
  /// The value size, rounded up to whole vectors.
  LFM_HOST_DEVICE int32_t padded_size() const { return (value_size + 15) / 16 * 16; }
  LFM_HOST_DEVICE int64_t chunk_floats() const {
    return int64_t{key_size + kChunk} * padded_size() + int64_t{kChunk} * (key_size + 1);
  }
  LFM_HOST_DEVICE int64_t memory_floats() const { return 2 * chunk_floats() * heads; }
};

/// One head's memory of the chunk that holds a position.
struct Chunk {
  LFM_HOST_DEVICE Chunk(const Recurrence& shape, float* memory, int32_t head, int64_t position)
      : start(memory + (position / kChunk % 2 * shape.heads + head) * shape.chunk_floats()),
        updates(start + int64_t{shape.key_size} * shape.padded_size()),
        keys(updates + int64_t{kChunk} * shape.padded_size()),
        decays(keys + int64_t{kChunk} * shape.key_size) {}

  float* start;                    ///< S before the chunk's first token.
  float *updates, *keys, *decays;  ///< A row for each of its tokens.
};

/// A batch on its way through the heads.
struct RecurrentBatch {
  Recurrence shape;
  const float* filtered;
  const float *steps, *rates;  ///< For each token and head. Only the delta rule has rates.
  /// For each head. `skip` is the share of the value that is added to the result, and may be null.
  const float *step_bias, *decay, *skip;
  float *memory, *out;
};

struct Gates {
  float decay, rate;
};

LFM_HOST_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

LFM_HOST_DEVICE Gates gates_of(const RecurrentBatch& batch, int64_t token, int32_t head) {
  const int64_t at = token * batch.shape.heads + head;
  const float raw = batch.steps[at] + batch.step_bias[head], step = raw > 20 ? raw : log1pf(expf(raw));
  return {expf(batch.decay[head] * step), batch.shape.delta_rule ? sigmoid(batch.rates[at]) : step};
}

/// A smaller weight is dropped, because its products would be subnormal and slow.
inline constexpr float kSmallestWeight = 1e-20F;

/// A weight after one more decay.
LFM_HOST_DEVICE float decayed(float weight, float decay) {
  return weight * decay < kSmallestWeight ? 0 : weight * decay;
}

}  // namespace lfm
