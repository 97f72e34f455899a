// Attention, apart from its form for tensor cores.
#pragma once

#include "lib/run/cuda/bodies/thread.h"

namespace lfm::cuda {

/// The first position that the token at `position` sees.
LFM_DEVICE int first_seen(const Heads& heads, int position) {
  return heads.window > 0 ? greater(position + 1 - heads.window, 0) : 0;
}

template <class Thread>
LFM_DEVICE void run(const PlaceHeads& job, Thread& thread) {
  const Heads& heads = job.heads;
  const int size = heads.size, pairs = job.pairs, lane = thread.index % kWarp,
            slot = (thread.block_x * PlaceHeads::kThreads + thread.index) / kWarp;
  if (slot >= heads.queries + 2 * heads.keys) return;
  const int64_t token = thread.block_y, position = job.tokens.position() + token;
  const bool is_query = slot < heads.queries, is_value = slot >= heads.queries + heads.keys;
  const int head = is_query ? slot : (slot - heads.queries) % heads.keys, count = is_query ? heads.queries : heads.keys;
  const int64_t to = ((is_query ? token : position) * count + head) * size;
  if (is_value) {
    for (int i = lane; i < size; i += kWarp)
      store<Thread>(job.values[(token * count + head) * size + i], job.value_cache, to + i);
    return;
  }
  const float *values =
                  (is_query ? job.queries : job.keys) + (token * count + head) * (is_query ? job.query_stride : size),
              *gain = is_query ? job.query_norm : job.key_norm;
  const auto entry = [&](float value) {
    value *= job.gain;
    return job.rounded ? from_bits(Thread::narrow(0, value, Type::BF16)) : value;
  };
  float squares = 0;
  for (int i = lane; i < size; i += kWarp) {
    // A norm that follows the rotation meets pairs whose lengths it has changed.
    float stretch = 1;
    if (job.norm_last && i < 2 * pairs) {
      const float angle = static_cast<float>(position) * job.frequencies[job.adjacent ? i / 2 : i % pairs];
      const float cosine = entry(cosf(angle)), sine = entry(sinf(angle));
      stretch = cosine * cosine + sine * sine;
    }
    squares += values[i] * values[i] * stretch;
  }
  const InputRow input{values, gain, norm_scale(warp_reduce(thread, squares), size, job.epsilon)};
  const float scale = is_query ? 1 / sqrtf(static_cast<float>(size)) : 1;
  for (int i = 2 * pairs + lane; i < size; i += kWarp)
    store<Thread>(input[i] * scale, is_query ? job.placed : job.key_cache, to + i);
  for (int i = lane; i < pairs; i += kWarp) {
    const float a = input[job.adjacent ? 2 * i : i], b = input[job.adjacent ? 2 * i + 1 : pairs + i];
    const float angle = static_cast<float>(position) * job.frequencies[i], cosine = scale * entry(cosf(angle)),
                sine = scale * entry(sinf(angle));
    store<Thread>(a * cosine - b * sine, is_query ? job.placed : job.key_cache, to + i);
    store<Thread>(b * cosine + a * sine, is_query ? job.placed : job.key_cache, to + pairs + i);
  }
}

/// Column `column` of `count` partial results in a row, as one.
struct Joined {
  float sum = 0, largest = -INFINITY, total = 0;

  LFM_DEVICE Joined(const float* parts, int count, int size, int column) {
    for (int i = 0; i < count; ++i) largest = fmaxf(largest, parts[i * (size + 2) + size]);
    for (int i = 0; i < count; ++i) {
      const float *part = parts + i * (size + 2), weight = expf(part[size] - largest);
      sum = fmaf(weight, part[column], sum);
      total = fmaf(weight, part[size + 1], total);
    }
  }
};

/// Lower than any score, yet finite, so that differences with it are numbers.
inline constexpr float kNoScore = -1e30F;

/// A few lanes share a position, with sixteen of its values each.
template <Type kCache, class Thread>
LFM_DEVICE void run(const Attend& job, Thread& thread) {
  using Unit = sixteen::Unit<kCache>;
  const Heads& heads = job.heads;
  const int size = heads.size, head = thread.block_x % heads.queries, span = thread.block_x / heads.queries;
  const int pieces = (size + 15) / 16, lane_bits = lane_bits_for(pieces), lanes = 1 << lane_bits,
            piece = thread.index & (lanes - 1);
  const int64_t row = int64_t{thread.block_y} * heads.queries + head;
  const auto query = Packet<float, 16>::up_to(job.queries + row * size + 16 * piece, size - 16 * piece);
  const int last = job.tokens.position() + thread.block_y, earliest = first_seen(heads, last),
            spans = spans_for(last + 1 - earliest), length = (last - earliest) / spans + 1;
  if (span >= spans) return;
  const int first = earliest + span * length, end = lesser(first + length, last + 1),
            key_head = head / (heads.queries / heads.keys);

  float sums[16] = {}, largest = kNoScore, total = 0;
  for (int base = first + (thread.index / kWarp * kWarp >> lane_bits); base < end;
       base += Attend::kThreads >> lane_bits) {
    const int position = base + (thread.index % kWarp >> lane_bits);
    const int64_t at = (int64_t{lesser(position, end - 1)} * heads.keys + key_head) * size * Unit::kBytes;
    Unit key, value;
    key.load({static_cast<const uint8_t*>(job.key_cache.data) + at, nullptr, size}, lesser(piece, pieces - 1));
    value.load({static_cast<const uint8_t*>(job.value_cache.data) + at, nullptr, size}, lesser(piece, pieces - 1));
    float score = 0;
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) score += query[i] * key.value(i);
    score = warp_reduce(thread, score, 1, lanes);
    if (position >= end) continue;
    const float raised = fmaxf(largest, score), kept = expf(largest - raised), weight = expf(score - raised);
    largest = raised;
    total = total * kept + weight;
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) sums[i] = sums[i] * kept + weight * value.value(i);
  }

  const float top = warp_reduce<true>(thread, largest, lanes), kept = expf(largest - top);
  float* mine = thread.shared + thread.index / kWarp * job.partial_floats();
  total *= kept;
  LFM_UNROLL
  for (float& sum : sums) sum *= kept;
  for (int mask = lanes; mask < kWarp; mask *= 2) {
    total += thread.exchange(total, mask);
    LFM_UNROLL
    for (float& sum : sums) sum += thread.exchange(sum, mask);
  }
  LFM_UNROLL
  for (int i = 0; i < 16; ++i) {
    if (thread.index % kWarp == piece && 16 * piece + i < size) mine[16 * piece + i] = sums[i];
  }
  if (thread.index % kWarp == 0) {
    mine[size] = top;
    mine[size + 1] = total;
  }
  thread.sync();
  if (thread.index >= size) return;
  const Joined joined(thread.shared, Attend::kThreads / kWarp, size, thread.index);
  if (job.spans == 1) {
    job.out[row * size + thread.index] = joined.sum / joined.total;
    return;
  }
  float* partial = job.partial + (row * job.spans + span) * job.partial_floats();
  partial[thread.index] = joined.sum;
  if (thread.index > 0) return;
  partial[size] = joined.largest;
  partial[size + 1] = joined.total;
}

template <class Thread>
LFM_DEVICE void run(const JoinSpans& join, Thread& thread) {
  const Attend& job = join.attend;
  if (thread.index >= job.heads.size) return;
  const int64_t row = int64_t{thread.block_y} * job.heads.queries + thread.block_x;
  const int last = job.tokens.position() + thread.block_y;
  const Joined joined(job.partial + row * job.spans * job.partial_floats(),
                      spans_for(last + 1 - first_seen(job.heads, last)), job.heads.size, thread.index);
  job.out[row * job.heads.size + thread.index] = joined.sum / joined.total;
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

}  // namespace lfm::cuda
