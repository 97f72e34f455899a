// The kernels' code. It reaches CUDA only through a `Thread`, so that tests can run it on simulated threads:
//   index, block_x, block_y   where the thread is
//   shared                    the block's `kSharedFloats`
//   sync()                    waits for the whole block
//   exchange(value, mask)     the value of the warp's lane `lane ^ mask`
//   narrow(value, type)       the bits of the nearest F16 or BF16
#pragma once

#include "lib/run/cuda/kernels.h"
#include "quant/sixteen.h"

#ifdef __CUDACC__
#define LFM_DEVICE __device__ __forceinline__
#else
#define LFM_DEVICE inline
#endif

namespace lfm::cuda {

LFM_DEVICE float load(Typed from, int64_t index) {
  if (from.type == Type::F32) return static_cast<const float*>(from.data)[index];
  return sixteen::from_half(static_cast<const uint16_t*>(from.data)[index]);  // Only caches are loaded, never BF16.
}

template <class Thread>
LFM_DEVICE void store(float value, Typed to, int64_t index) {
  if (to.type == Type::F32) {
    static_cast<float*>(to.data)[index] = value;
  } else {
    static_cast<uint16_t*>(to.data)[index] = Thread::narrow(value, to.type);
  }
}

template <bool kMax = false, class Thread>
LFM_DEVICE float warp_reduce(Thread& thread, float value) {
  LFM_UNROLL
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    const float other = thread.exchange(value, mask);
    value = kMax ? fmaxf(value, other) : value + other;
  }
  return value;
}

/// Uses the first `kWarp` shared floats.
template <int kThreads, bool kMax = false, class Thread>
LFM_DEVICE float block_reduce(Thread& thread, float value) {
  value = warp_reduce<kMax>(thread, value);
  thread.sync();
  if (thread.index % kWarp == 0) thread.shared[thread.index / kWarp] = value;
  thread.sync();
  value = thread.shared[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp)
    value = kMax ? fmaxf(value, thread.shared[warp]) : value + thread.shared[warp];
  return value;
}

/// One row of an `Input`, which the whole block opens together.
struct InputRow {
  const float *values, *gain;
  float scale;

  LFM_DEVICE float operator[](int column) const {
    return gain == nullptr ? values[column] : values[column] * scale * gain[column];
  }
};

template <int kThreads, class Thread>
LFM_DEVICE InputRow open_row(Thread& thread, const Input& input, int64_t row, int columns) {
  const float* values = input.data + row * columns;
  if (input.gain == nullptr) return {values, nullptr, 1};
  float squares = 0;
  for (int i = thread.index; i < columns; i += kThreads) squares += values[i] * values[i];
  return {values, input.gain,
          1 / sqrtf(block_reduce<kThreads>(thread, squares) / static_cast<float>(columns) + input.epsilon)};
}

LFM_DEVICE void merge(float product, const Output& output, int64_t index, int column) {
  if (output.bias != nullptr) product += output.bias[column];
  if (output.squared_relu) product = product < 0 ? 0 : product * product;
  // The second term keeps the cap from hiding an overflow.
  if (output.cap > 0) product = output.cap * tanhf(product / output.cap) + 0 * product;
  float& place = output.data[index];
  if (output.merge == Merge::Add) product += place;
  if (output.merge == Merge::Times) product *= place;
  if (output.merge == Merge::TimesSilu) product *= place / (1 + expf(-place));
  place = product;
}

template <Type kType, class Thread>
LFM_DEVICE void run_as(const MultiplyRows& job, Thread& thread) {
  constexpr int kRows = MultiplyRows::kRowsPerWarp, kTile = MultiplyRows::kTileColumns;
  const Weights& weights = job.weights;
  const int lane = thread.index % kWarp,
            first_row = thread.block_x * MultiplyRows::kRowsPerBlock + thread.index / kWarp * kRows;
  const int64_t expert = job.choices != nullptr ? job.choices[thread.block_y].expert : 0;
  const InputRow input =
      open_row<MultiplyRows::kThreads>(thread, job.input, thread.block_y / job.repeats, weights.columns);
  float* tile = thread.shared + kWarp;
  float sums[kRows] = {};
  for (int left = 0; left < weights.columns; left += kTile) {
    const int pieces = ((weights.columns - left < kTile ? weights.columns - left : kTile) + 15) / 16;
    if (left > 0) thread.sync();
    for (int i = thread.index; i < 16 * pieces; i += MultiplyRows::kThreads)
      tile[i / 16 * 20 + i % 16] = left + i < weights.columns ? input[left + i] : 0;
    thread.sync();
    for (int piece = lane; piece < pieces; piece += kWarp) {
      const sixteen::Words<16, 16> x(reinterpret_cast<const uint8_t*>(tile + 20 * piece));
      LFM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int row = first_row + r < weights.rows ? first_row + r : weights.rows - 1;
        float decoded[16];
        sixteen::decode<kType>(weights.data + (expert * weights.rows + row) * weights.row_bytes, left / 16 + piece,
                               weights.columns, decoded);
        LFM_UNROLL
        for (int i = 0; i < 16; ++i) sums[r] += decoded[i] * sixteen::from_bits(x.word[i]);
      }
    }
  }
  LFM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float sum = warp_reduce(thread, sums[r]);
    const int row = first_row + r;
    if (lane == 0 && row < weights.rows) merge(sum, job.output, int64_t{thread.block_y} * weights.rows + row, row);
  }
}

template <Type kType, class Thread>
LFM_DEVICE void run_as(const Unpack& job, Thread& thread) {
  const Weights& weights = job.weights;
  const int pieces = (weights.columns + 15) / 16;
  const int64_t index = int64_t{thread.block_x} * Unpack::kThreads + thread.index, row = index / pieces;
  if (row >= weights.rows) return;
  const int piece = static_cast<int>(index % pieces);
  float decoded[16];
  sixteen::decode<kType>(weights.data + row * weights.row_bytes, piece, weights.columns, decoded);
  if (job.out.type != Type::F32 && weights.columns % 16 == 0) {
    struct alignas(16) Narrow {
      uint16_t values[16];
    } narrow;
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) narrow.values[i] = Thread::narrow(decoded[i], job.out.type);
    static_cast<Narrow*>(job.out.data)[index] = narrow;
    return;
  }
  LFM_UNROLL
  for (int i = 0; i < 16; ++i) {
    if (16 * piece + i < weights.columns) store<Thread>(decoded[i], job.out, row * weights.columns + 16 * piece + i);
  }
}

template <class Thread>
LFM_DEVICE void run(const Prepare& job, Thread& thread) {
  const int64_t row = thread.block_x;
  const InputRow input =
      open_row<Prepare::kThreads>(thread, job.input, job.sources != nullptr ? job.sources[row] : row, job.columns);
  for (int i = thread.index; i < job.columns; i += Prepare::kThreads)
    store<Thread>(input[i], job.out, row * job.columns + i);
}

template <class Thread>
LFM_DEVICE void run(const Finish& job, Thread& thread) {
  const int64_t index = int64_t{thread.block_x} * Finish::kThreads + thread.index;
  if (index < int64_t{job.count} * job.width)
    merge(job.products[index], job.output, index, static_cast<int>(index % job.width));
}

template <class Thread>
LFM_DEVICE void run(const Convolve& job, Thread& thread) {
  const int64_t channel = thread.block_x * Convolve::kThreads + thread.index, channels = job.channels;
  if (channel >= channels) return;
  const int token = thread.block_y, start = *job.tokens.position;
  const auto part = [&](int of_token, int which) { return job.projected[(3 * of_token + which) * channels + channel]; };
  const auto input = [&](int of_token) {
    return job.is_gated ? part(of_token, 0) * part(of_token, 2) : job.projected[of_token * channels + channel];
  };
  const auto remembered = [&](int of_token) -> float& {
    return job.history[(start + of_token) % job.depth * channels + channel];
  };
  if (job.filters) {
    float sum = 0;
    for (int tap = 0; tap < job.tap_count; ++tap) {
      const int earlier = token + tap + 1 - job.tap_count;
      if (start + earlier >= 0)
        sum += job.taps[tap * channels + channel] * (earlier < 0 ? remembered(earlier) : input(earlier));
    }
    if (job.bias != nullptr) sum += job.bias[channel];
    job.out[token * channels + channel] = sum * (job.is_gated ? part(token, 1) : sigmoid(sum));
  }
  if (job.remembers && job.tokens.count - token <= job.depth) remembered(token) = input(token);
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
    const int64_t position = *job.tokens.position + token;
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

template <class Thread>
LFM_DEVICE void run(const NormRuns& job, Thread& thread) {
  const int64_t first = int64_t{thread.block_x} * job.size, at = int64_t{thread.block_y} * job.stride + first;
  const InputRow input = open_row<NormRuns::kThreads>(
      thread, {job.input.data + at, job.input.gain + first, job.input.epsilon}, 0, job.size);
  for (int i = thread.index; i < job.size; i += NormRuns::kThreads) merge(input[i], job.output, at + i, i);
}

template <class Thread>
LFM_DEVICE void run(const ApplyGates& job, Thread& thread) {
  const int64_t index = int64_t{thread.block_x} * ApplyGates::kThreads + thread.index;
  if (index >= job.runs * job.size) return;
  const float gate = job.gates[index / job.size * job.run_step + index % job.size * job.value_step];
  job.values[index] *= sigmoid(gate) * (job.silu ? gate : 1);
}

template <class Thread>
LFM_DEVICE void run(const ApplyOuterGates& job, Thread& thread) {
  const int64_t token = thread.block_y, channel = thread.block_x * ApplyOuterGates::kThreads + thread.index;
  if (channel >= int64_t{job.heads} * job.size) return;
  const float by_head = job.by_head[token * job.heads + channel / job.size];
  const float gate = by_head * sigmoid(by_head) * job.within_head[token * job.size + channel % job.size];
  job.values[token * job.heads * job.size + channel] *= gate * sigmoid(gate);
}

template <class Thread>
LFM_DEVICE void run(const PlaceHeads& job, Thread& thread) {
  const Heads& heads = job.heads;
  const int size = heads.size, pairs = job.pairs;
  const int64_t token = thread.block_y, position = *job.tokens.position + token;
  const bool is_query = thread.block_x < heads.queries, is_value = thread.block_x >= heads.queries + heads.keys;
  const int head = is_query ? thread.block_x : (thread.block_x - heads.queries) % heads.keys,
            count = is_query ? heads.queries : heads.keys;
  const int64_t to = ((is_query ? token : position) * count + head) * size;
  if (is_value) {
    for (int i = thread.index; i < size; i += kWarp)
      store<Thread>(job.values[(token * count + head) * size + i], job.value_cache, to + i);
    return;
  }
  const float *values =
                  (is_query ? job.queries : job.keys) + (token * count + head) * (is_query ? job.query_stride : size),
              *gain = is_query ? job.query_norm : job.key_norm;
  const auto entry = [&](float value) {
    value *= job.gain;
    return job.rounded ? sixteen::from_bits(uint32_t{Thread::narrow(value, Type::BF16)} << 16) : value;
  };
  float squares = 0;
  for (int i = thread.index; i < size; i += kWarp) {
    // A norm that follows the rotation meets pairs whose lengths it has changed.
    float stretch = 1;
    if (job.norm_last && i < 2 * pairs) {
      const float angle = static_cast<float>(position) * job.frequencies[job.adjacent ? i / 2 : i % pairs];
      const float cosine = entry(cosf(angle)), sine = entry(sinf(angle));
      stretch = cosine * cosine + sine * sine;
    }
    squares += values[i] * values[i] * stretch;
  }
  const InputRow input{values, gain, 1 / sqrtf(warp_reduce(thread, squares) / static_cast<float>(size) + job.epsilon)};
  const float scale = is_query ? 1 / sqrtf(static_cast<float>(size)) : 1;
  for (int i = 2 * pairs + thread.index; i < size; i += kWarp)
    store<Thread>(input[i] * scale, is_query ? job.placed : job.key_cache, to + i);
  for (int i = thread.index; i < pairs; i += kWarp) {
    const float a = input[job.adjacent ? 2 * i : i], b = input[job.adjacent ? 2 * i + 1 : pairs + i];
    const float angle = static_cast<float>(position) * job.frequencies[i], cosine = scale * entry(cosf(angle)),
                sine = scale * entry(sinf(angle));
    store<Thread>(a * cosine - b * sine, is_query ? job.placed : job.key_cache, to + i);
    store<Thread>(b * cosine + a * sine, is_query ? job.placed : job.key_cache, to + pairs + i);
  }
}

template <class Thread>
LFM_DEVICE void run(const Attend& job, Thread& thread) {
  constexpr int kWarps = Attend::kThreads / kWarp, kPerLane = kMaxHeadSize / kWarp, kStride = kMaxHeadSize + 2;
  const Heads& heads = job.heads;
  const int size = heads.size, lane = thread.index % kWarp, warp = thread.index / kWarp;
  const int key_head = thread.block_x / (heads.queries / heads.keys), last = *job.tokens.position + thread.block_y;
  const int64_t at = (int64_t{thread.block_y} * heads.queries + thread.block_x) * size;
  float query[kPerLane], sums[kPerLane] = {}, largest = -INFINITY, total = 0;
  LFM_UNROLL
  for (int i = 0; i < kPerLane; ++i) query[i] = lane + i * kWarp < size ? job.queries[at + lane + i * kWarp] : 0;
  const int first = heads.window > 0 && last >= heads.window ? last + 1 - heads.window : 0;
  for (int64_t position = first + warp; position <= last; position += kWarps) {
    const int64_t cached = (position * heads.keys + key_head) * size + lane;
    float score = 0, value[kPerLane] = {};
    LFM_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (lane + i * kWarp >= size) break;
      score += query[i] * load(job.key_cache, cached + i * kWarp);
      value[i] = load(job.value_cache, cached + i * kWarp);
    }
    score = warp_reduce(thread, score);
    const float raised = fmaxf(largest, score), kept = expf(largest - raised), weight = expf(score - raised);
    largest = raised;
    total = total * kept + weight;
    LFM_UNROLL
    for (int i = 0; i < kPerLane; ++i) sums[i] = sums[i] * kept + weight * value[i];
  }
  float* mine = thread.shared + warp * kStride;
  LFM_UNROLL
  for (int i = 0; i < kPerLane; ++i) mine[lane + i * kWarp] = sums[i];
  if (lane == 0) {
    mine[kMaxHeadSize] = largest;
    mine[kMaxHeadSize + 1] = total;
  }
  thread.sync();
  if (thread.index >= size) return;
  for (int other = 0; other < kWarps; ++other) largest = fmaxf(largest, thread.shared[other * kStride + kMaxHeadSize]);
  float sum = total = 0;
  for (const float* part = thread.shared; part != thread.shared + kWarps * kStride; part += kStride) {
    const float weight = expf(part[kMaxHeadSize] - largest);
    sum += weight * part[thread.index];
    total += weight * part[kMaxHeadSize + 1];
  }
  job.out[at + thread.index] = sum / total;
}

template <class Thread>
LFM_DEVICE void run(const Softmax& job, Thread& thread) {
  const int64_t at = (int64_t{thread.block_y} * job.count + thread.block_x) * job.stride;
  const int visible = job.first_visible + thread.block_x,
            first = job.window > 0 && visible > job.window ? visible - job.window : 0;
  float largest = -INFINITY, total = 0;
  for (int i = first + thread.index; i < visible; i += Softmax::kThreads) largest = fmaxf(largest, job.scores[at + i]);
  largest = block_reduce<Softmax::kThreads, true>(thread, largest);
  for (int i = first + thread.index; i < visible; i += Softmax::kThreads) total += expf(job.scores[at + i] - largest);
  total = block_reduce<Softmax::kThreads>(thread, total);
  for (int i = thread.index; i < job.stride; i += Softmax::kThreads)
    store<Thread>(i >= first && i < visible ? expf(job.scores[at + i] - largest) / total : 0, job.out, at + i);
}

template <class Thread>
LFM_DEVICE void run(const Route& job, Thread& thread) {
  const int64_t token = thread.block_x * Route::kThreads + thread.index;
  if (token < job.count)
    route(job.scores + token * job.routing.experts, job.bias, job.routing, job.choices + token * job.routing.used);
}

template <class Thread>
LFM_DEVICE void run(const Combine& job, Thread& thread) {
  const int64_t column = thread.block_x * Combine::kThreads + thread.index, width = job.width;
  if (column >= width) return;
  float sum = 0;
  for (int choice = thread.block_y * job.used; choice < (thread.block_y + 1) * job.used; ++choice) {
    const int row = job.row_of_choice != nullptr ? job.row_of_choice[choice] : choice;
    sum += job.choices[choice].weight * job.results[row * width + column];
  }
  merge(sum, job.output, thread.block_y * width + column, static_cast<int>(column));
}

/// Runs a kernel's body. One that reads weights is compiled for each type, so that each gets its own registers.
template <Type kType>
struct Body {
  template <class Job, class Thread>
  static LFM_DEVICE void call(const Job& job, Thread& thread) {
    if constexpr (kType == Type::Unknown) {
      run(job, thread);
    } else {
      run_as<kType>(job, thread);
    }
  }
};

/// Calls `launch(job, Body<...>())` for whatever `kernel` holds.
template <class Launch>
void dispatch(const Kernel& kernel, const Launch& launch) {
  std::visit(
      [&](const auto& job) {
        if constexpr (requires { job.weights; }) {
          sixteen::visit_type(job.weights.type, [&](auto tag) { launch(job, Body<decltype(tag)::kType>()); });
        } else {
          launch(job, Body<Type::Unknown>());
        }
      },
      kernel);
}

}  // namespace lfm::cuda
