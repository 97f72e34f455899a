#include "lib/run/cpu/recur.h"

#include <algorithm>

#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/run/cpu/recur.cpp"
#include <hwy/foreach_target.h>

#include "lib/run/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// out = (add ? out : 0) + left × right, for `count` rows.
template <bool kTransposed = false>
void multiply_rows(FloatRows left, size_t count, const CachedMatrix& right, bool add, FloatRows out) {
  using Floats = FloatFormat<Type::F32>;
  const auto left_at = [&](size_t row) {
    return FloatRows{left.data + row * (kTransposed ? 1 : left.stride), left.stride};
  };
  const auto out_at = [&](size_t row) { return FloatRows{out.data + row * out.stride, out.stride}; };
  size_t row = 0;
  for (; row + 4 <= count; row += 4) multiply_cached<Floats, 4, kTransposed>(left_at(row), right, add, out_at(row));
  for (; row < count; ++row) multiply_cached<Floats, 1, kTransposed>(left_at(row), right, add, out_at(row));
}

HWY_INLINE CachedMatrix matrix_at(const float* data, size_t rows, size_t columns, size_t ahead = 0) {
  return {reinterpret_cast<const uint8_t*>(data), reinterpret_cast<const uint8_t*>(data + ahead), rows, columns};
}

HWY_INLINE void copy_scaled(const float* from, float factor, size_t count, float* to) {
  for_lanes(count, [&](auto d, size_t i)
                       LFM_LAMBDA { hn::StoreU(hn::Mul(hn::LoadU(d, from + i), hn::Set(d, factor)), d, to + i); });
}

HWY_INLINE float dot(const float* a, const float* b, size_t count) {
  VF sums = hn::Zero(df);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = hn::MulAdd(hn::LoadU(df, a + i), hn::LoadU(df, b + i), sums);
  float sum = sum_of(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

/// How much is left of the chunk's start and of each of its updates.
struct Remains {
  float start = 1;
  float updates[kChunk];

  Remains(const Chunk& chunk, size_t count) {
    for (size_t i = count; i-- > 0; start = decayed(start, chunk.decays[i])) updates[i] = start;
  }
};

/// Turns `product`, which is `vector` times the chunk's start, into `vector` times the state after `count` updates.
HWY_NOINLINE void catch_up(const Recurrence& shape, const Chunk& chunk, const Remains& remains, size_t count,
                           const float* vector, float* product) {
  float weights[kChunk];
  for (size_t i = 0; i < count; ++i)
    weights[i] = remains.updates[i] * dot(vector, chunk.keys + i * shape.key_size, shape.key_size);
  copy_scaled(product, remains.start, shape.padded_size(), product);
  multiply_rows({weights, 0}, 1, matrix_at(chunk.updates, count, shape.padded_size()), true, {product, 0});
}

/// Forms the state after a whole chunk.
void close_chunk(const Recurrence& shape, const Chunk& chunk, float* scratch, float* state) {
  const size_t padded = shape.padded_size(), key_size = shape.key_size;
  const Remains remains(chunk, kChunk);
  for (size_t i = 0; i < kChunk; ++i)
    copy_scaled(chunk.updates + i * padded, remains.updates[i], padded, scratch + i * padded);
  copy_scaled(chunk.start, remains.start, key_size * padded, state);
  multiply_rows<true>({chunk.keys, key_size}, key_size, matrix_at(scratch, kChunk, padded), true, {state, padded});
}

void recur_kernel(const RecurrentBatch& batch, int32_t head, int64_t position, int64_t tokens,
                  cpu::Buffer<float>& scratch) {
  const Recurrence shape = batch.shape;
  const size_t padded = shape.padded_size(), key_size = shape.key_size, size = shape.value_size,
               width = shape.channels();
  float *by_query = scratch.reserve(kChunk * (2 * padded + key_size)), *by_key = by_query + kChunk * padded,
        *queries = by_key + kChunk * padded;
  if (position == 0) std::fill_n(Chunk(shape, batch.memory, head, 0).start, key_size * padded, 0.0F);
  for (int64_t first = 0, count = 0; first < tokens; first += count) {
    const Chunk chunk(shape, batch.memory, head, position + first);
    const size_t seen = (position + first) % kChunk;
    count = std::min<int64_t>(tokens - first, kChunk - seen);
    // Side by side, since a batch's rows lie so far apart that they would share a few sets of the cache.
    for (int64_t i = 0; i < count; ++i) {
      const float* group = batch.filtered + (first + i) * width + shape.group_of(head) * key_size;
      std::copy_n(group + shape.queries_at, key_size, queries + i * key_size);
      std::copy_n(group + shape.keys_at, key_size, chunk.keys + (seen + i) * key_size);
    }
    const CachedMatrix start = matrix_at(chunk.start, key_size, padded, count == tokens ? shape.chunk_floats() : 0);
    multiply_rows({queries, key_size}, count, start, false, {by_query, padded});
    if (shape.delta_rule)
      multiply_rows({chunk.keys + seen * key_size, key_size}, count, start, false, {by_key, padded});
    for (int64_t i = 0; i < count; ++i) {
      const size_t place = seen + i;
      const Gates gates = gates_of(batch, first + i, head);
      chunk.decays[place] = gates.decay;
      const Remains remains(chunk, place + 1);
      const float* value = batch.filtered + (first + i) * width + shape.values_at + head * size;
      float *update = chunk.updates + place * padded, *known = by_key + i * padded, *result = by_query + i * padded;
      if (shape.delta_rule) catch_up(shape, chunk, remains, place, chunk.keys + place * key_size, known);
      for_lanes(size, [&](auto d, size_t at) LFM_LAMBDA {
        const auto wanted = hn::LoadU(d, value + at);
        hn::StoreU(
            hn::Mul(shape.delta_rule ? hn::Sub(wanted, hn::LoadU(d, known + at)) : wanted, hn::Set(d, gates.rate)), d,
            update + at);
      });
      catch_up(shape, chunk, remains, place + 1, queries + i * key_size, result);
      float* out = batch.out + ((first + i) * shape.heads + head) * size;
      const float skip = batch.skip != nullptr ? batch.skip[head] : 0;
      for_lanes(size, [&](auto d, size_t at) LFM_LAMBDA {
        hn::StoreU(hn::MulAdd(hn::LoadU(d, value + at), hn::Set(d, skip), hn::LoadU(d, result + at)), d, out + at);
      });
    }
    if (seen + count == kChunk)
      close_chunk(shape, chunk, by_query, Chunk(shape, batch.memory, head, position + first + count).start);
  }
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(recur_kernel);

void cpu::recur(const RecurrentBatch& batch, int32_t head, int64_t position, int64_t tokens, Buffer<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(recur_kernel)(batch, head, position, tokens, scratch);
}

}  // namespace lfm
#endif
