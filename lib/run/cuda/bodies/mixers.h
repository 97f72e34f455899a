// The convolution and the recurrences.
#pragma once

#include "lib/run/cuda/bodies/thread.h"

namespace lfm::cuda {

/// One channel of a convolution, over a batch that starts at position `start`.
struct Channel {
  const Convolve& job;
  int channel, start;

  LFM_DEVICE float& remembered(int token) const {
    return job.history[(start + token) % job.depth * job.channels + channel];
  }

  LFM_DEVICE float tap(int which) const { return job.taps[which * job.channels + channel]; }

  /// The sum over the taps that reach back before the batch.
  LFM_DEVICE float earlier_sum(int token) const {
    float sum = 0;
    const int first = token + 1 - job.tap_count;
    int slot = (start + greater(first, -start)) % job.depth;
    LFM_ROLLED
    for (int earlier = greater(first, -start); earlier < 0; earlier += 2) {
      // Two at a time, which for three taps is one trip to memory.
      const int second = slot + 1 == job.depth ? 0 : slot + 1;
      const float* ring = job.history + channel;
      const float a = tap(earlier - first), x = ring[slot * job.channels], b = tap(earlier + 1 - first),
                  y = ring[second * job.channels];
      sum = fmaf(a, x, sum);
      if (earlier < -1) sum = fmaf(b, y, sum);
      slot = second + 1 == job.depth ? 0 : second + 1;
    }
    return sum;
  }
};

template <class Thread>
LFM_DEVICE void run(const Convolve& job, Thread& thread) {
  const int channel = thread.block_x * Convolve::kThreads + thread.index;
  if (channel >= job.channels) return;
  const int token = job.tokens.count - 1 - thread.block_y, first = token + 1 - job.tap_count;
  const Channel filter{job, channel, job.tokens.position()};
  const auto at = [&](int row) { return job.projected[int64_t{row} * job.channels + channel]; };
  const auto input = [&](int of_token) {
    return job.is_gated ? at(3 * of_token) * at(3 * of_token + 2) : at(of_token);
  };
  if (job.filters) {
    float sum = filter.earlier_sum(token);
    for (int other = greater(first, 0); other <= token; ++other)
      sum = fmaf(filter.tap(other - first), input(other), sum);
    if (job.bias != nullptr) sum += job.bias[channel];
    job.out[int64_t{token} * job.channels + channel] = job.is_gated ? sum * at(3 * token + 1) : silu(sum);
  }
  if (job.remembers) filter.remembered(token) = input(token);
}

/// What is left of the update at `place` after the token at `last`. Place -1 is the chunk's start.
LFM_DEVICE float remains_of(const Chunk& chunk, int place, int last) {
  float weight = 1;
  for (int i = last; i > place; --i) weight = decayed(weight, chunk.decays[i]);
  return weight;
}

/// Forms one column of the state after a whole chunk.
LFM_DEVICE void close_chunk(const Recurrence& shape, const Chunk& chunk, int column, float* state) {
  const int64_t padded = shape.padded_size();
  float updates[kChunk];
  LFM_UNROLL
  for (int i = 0; i < kChunk; ++i) updates[i] = remains_of(chunk, i, kChunk - 1) * chunk.updates[i * padded + column];
  const float kept = remains_of(chunk, -1, kChunk - 1);
  for (int k = 0; k < shape.key_size; ++k) {
    float sum = kept * chunk.start[k * padded + column];
    LFM_UNROLL
    for (int i = 0; i < kChunk; ++i) sum += chunk.keys[i * shape.key_size + k] * updates[i];
    state[k * padded + column] = sum;
  }
}

template <class Thread>
LFM_DEVICE void run(const Recur& job, Thread& thread) {
  const RecurrentBatch& batch = job.batch;
  const Recurrence& shape = batch.shape;
  const int head = thread.block_x, key_size = shape.key_size;
  const int64_t padded = shape.padded_size();
  // The weight of each of the chunk's updates in the query's product, and in the key's.
  float *for_query = thread.shared, *for_key = thread.shared + kChunk;
  for (int64_t token = 0; token < job.tokens.count; ++token) {
    const int64_t position = job.tokens.position() + token;
    const int place = static_cast<int>(position % kChunk);
    const Chunk chunk(shape, batch.memory, head, position);
    const float *row = batch.filtered + token * shape.channels(), *group = row + shape.group_of(head) * key_size;
    const float *query = group + shape.queries_at, *key = group + shape.keys_at;
    const Gates gates = gates_of(batch, token, head);
    for (int k = thread.index; k < key_size; k += Recur::kThreads) chunk.keys[place * key_size + k] = key[k];
    if (thread.index == 0) chunk.decays[place] = gates.decay;
    thread.sync();
    if (const int earlier = thread.index % kChunk; thread.index < 2 * kChunk && earlier <= place) {
      const float* vector = thread.index < kChunk ? query : key;
      float sum = 0;
      for (int k = 0; k < key_size; ++k) sum += vector[k] * chunk.keys[earlier * key_size + k];
      thread.shared[thread.index] = sum * remains_of(chunk, earlier, place);
    }
    thread.sync();
    for (int column = thread.index; column < shape.value_size; column += Recur::kThreads) {
      float result = 0, known = 0;
      for (int k = 0; k < key_size; ++k) {
        float& stored = chunk.start[k * padded + column];
        if (position == 0) stored = 0;
        result += query[k] * stored;
        known += key[k] * stored;
      }
      const float kept = remains_of(chunk, -1, place), value = row[shape.values_at + head * shape.value_size + column];
      result *= kept;
      known *= kept;
      for (int i = 0; i < place; ++i) {
        result += for_query[i] * chunk.updates[i * padded + column];
        known += for_key[i] * chunk.updates[i * padded + column];
      }
      const float update = gates.rate * (shape.delta_rule ? value - known : value);
      chunk.updates[place * padded + column] = update;
      batch.out[(token * shape.heads + head) * shape.value_size + column] =
          result + for_query[place] * update + (batch.skip != nullptr ? batch.skip[head] * value : 0);
      if (place == kChunk - 1) close_chunk(shape, chunk, column, Chunk(shape, batch.memory, head, position + 1).start);
    }
  }
}

}  // namespace lfm::cuda
