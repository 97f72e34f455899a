#include "lib/run/cpu/recur.h"

#include <algorithm>

#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/run/cpu/recur.cpp"
#include <hwy/foreach_target.h>

#include "lib/run/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// out = add + left × right, for `count` rows.
template <bool kTransposed = false>
void multiply_rows(FloatRows left, size_t count, const CachedMatrix& right, Addend add, FloatRows out) {
  using Floats = FloatFormat<Type::F32>;
  const auto left_at = [&](size_t row) {
    return FloatRows{left.data + row * (kTransposed ? 1 : left.stride), left.stride};
  };
  const auto out_at = [&](size_t row) { return FloatRows{out.data + row * out.stride, out.stride}; };
  const auto add_at = [&](size_t row) {
    return Addend{add.data != nullptr ? add.data + row * out.stride : nullptr, add.factor};
  };
  size_t row = 0;
  for (; row + 4 <= count; row += 4)
    multiply_cached<Floats, 4, kTransposed>(left_at(row), right, add_at(row), out_at(row));
  for (; row < count; ++row) multiply_cached<Floats, 1, kTransposed>(left_at(row), right, add_at(row), out_at(row));
}

HWY_INLINE CachedMatrix matrix_at(const float* data, size_t rows, size_t columns, const float* next = nullptr) {
  return {reinterpret_cast<const uint8_t*>(data), reinterpret_cast<const uint8_t*>(next != nullptr ? next : data), rows,
          columns};
}

HWY_INLINE void copy_scaled(const float* from, float factor, size_t count, float* to) {
  for_lanes(count, [&](auto d, size_t i)
                       LFM_LAMBDA { hn::StoreU(hn::Mul(hn::LoadU(d, from + i), hn::Set(d, factor)), d, to + i); });
}

HWY_INLINE void prefetch(const float* values, size_t count) {
  for (size_t i = 0; i < count; i += 16) __builtin_prefetch(values + i, 0, 2);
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
  HWY_ALIGN float updates[kChunk] = {};
  float start = 1;

  HWY_INLINE void pass_token(size_t place, float decay) {
    start = decayed(start, decay);
    for (size_t i = 0; i < kChunk; i += kLanes) {
      const VF left = hn::Mul(hn::Load(df, updates + i), hn::Set(df, decay));
      const VF kept = hn::IfThenZeroElse(hn::Lt(left, hn::Set(df, kSmallestWeight)), left);
      hn::Store(hn::IfThenElse(hn::FirstN(df, place > i ? place - i : 0), kept, hn::Set(df, 1)), df, updates + i);
    }
  }
};

/// Takes some heads of one group through a batch, a chunk at a time, so that they share the work on queries and keys.
class Siblings {
 public:
  Siblings(const RecurrentBatch& batch, int64_t position, int64_t tokens, cpu::Buffer<float>& scratch)
      : batch_(batch),
        shape_(batch.shape),
        position_(position),
        tokens_(tokens),
        padded_(shape_.padded_size()),
        key_size_(shape_.key_size),
        width_(shape_.channels()),
        by_query_(scratch.reserve(kChunk * (2 * padded_ + key_size_))),
        by_key_(by_query_ + kChunk * padded_),
        queries_(by_key_ + kChunk * padded_) {}

  void run(int32_t first, int32_t end) {
    for (first_ = 0; first_ < tokens_; first_ += count_) {
      seen_ = (position_ + first_) % kChunk;
      count_ = std::min<int64_t>(tokens_ - first_, kChunk - seen_);
      gather(head_at(first));
      for (int32_t index = first; index < end; ++index) advance(head_at(index), head_at((index + 1) % shape_.heads));
    }
  }

 private:
  int32_t head_at(int32_t index) const {
    const int32_t members = shape_.heads / shape_.groups;
    return shape_.heads_tiled ? index % members * shape_.groups + index / members : index;
  }
  Chunk chunk_of(int32_t head, int64_t token) const { return {shape_, batch_.memory, head, position_ + token}; }

  /// A batch's rows lie too far apart for the hardware to see the pattern.
  HWY_INLINE void fetch_next_chunks(int64_t token, const float* values, size_t stride, size_t count) const {
    if (token + kChunk < tokens_) prefetch(values + kChunk * stride, count);
  }

  /// Puts queries and keys side by side, since a batch's rows would share a few sets of the cache.
  void gather(int32_t head) {
    keys_ = chunk_of(head, first_).keys;
    for (int64_t i = 0; i < count_; ++i) {
      const float* group = batch_.filtered + (first_ + i) * width_ + shape_.group_of(head) * key_size_;
      float *query = queries_ + i * key_size_, *key = keys_ + (seen_ + i) * key_size_;
      copy_scaled(group + shape_.queries_at, 1, key_size_, query);
      copy_scaled(group + shape_.keys_at, 1, key_size_, key);
      for (const int32_t at : {shape_.queries_at, shape_.keys_at})
        fetch_next_chunks(first_ + i, group + at, width_, key_size_);
      for (int64_t place = 0; place <= seen_ + i; ++place) {
        query_dots_[i][place] = dot(query, keys_ + place * key_size_, key_size_);
        if (shape_.delta_rule) key_dots_[i][place] = dot(key, keys_ + place * key_size_, key_size_);
      }
    }
  }

  /// Turns `product`, a vector times the chunk's start, into that vector times the state after `count` updates.
  HWY_INLINE void catch_up(const Chunk& chunk, const Remains& remains, size_t count, const float* dots,
                           float* product) const {
    HWY_ALIGN float weights[kChunk];
    for (size_t i = 0; i < kChunk; i += kLanes)
      hn::Store(hn::Mul(hn::Load(df, remains.updates + i), hn::LoadU(df, dots + i)), df, weights + i);
    multiply_rows({weights, 0}, 1, matrix_at(chunk.updates, count, padded_), {product, remains.start}, {product, 0});
  }

  void advance(int32_t head, int32_t next_head) {
    const Chunk chunk = chunk_of(head, first_);
    const size_t size = shape_.value_size, inner = shape_.heads * size;
    if (position_ + first_ == 0) std::fill_n(chunk.start, key_size_ * padded_, 0.0F);
    // A later batch can start only in one of the last two chunks.
    if (chunk.keys != keys_ && first_ + count_ + kChunk >= tokens_)
      copy_scaled(keys_ + seen_ * key_size_, 1, count_ * key_size_, chunk.keys + seen_ * key_size_);
    // What the chunk's earlier tokens left arrives while the state is multiplied.
    prefetch(chunk.updates, (seen_ + 1) * padded_);
    prefetch(chunk.decays, kChunk);
    prefetch(chunk.keys + seen_ * key_size_, key_size_);
    const CachedMatrix start =
        matrix_at(chunk.start, key_size_, padded_, count_ == tokens_ ? chunk_of(next_head, 0).start : nullptr);
    multiply_rows({queries_, key_size_}, count_, start, {}, {by_query_, padded_});
    if (shape_.delta_rule) multiply_rows({keys_ + seen_ * key_size_, key_size_}, count_, start, {}, {by_key_, padded_});

    Gates gates[kChunk];
    for (int64_t i = 0; i < count_; ++i) gates[i] = gates_of(batch_, first_ + i, head);
    Remains remains;
    for (int64_t place = 0; place < seen_; ++place) remains.pass_token(place, chunk.decays[place]);
    const bool delta_rule = shape_.delta_rule;
    const float skip = batch_.skip != nullptr ? batch_.skip[head] : 0;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t place = seen_ + i, token = first_ + i;
      remains.pass_token(place, chunk.decays[place] = gates[i].decay);
      const float *value = batch_.filtered + token * width_ + shape_.values_at + head * size, rate = gates[i].rate;
      float *update = chunk.updates + place * padded_, *known = by_key_ + i * padded_,
            *result = by_query_ + i * padded_;
      float* out = batch_.out + token * inner + head * size;
      fetch_next_chunks(token, value, width_, size);
      fetch_next_chunks(token, out, inner, size);
      if (delta_rule) catch_up(chunk, remains, place, key_dots_[i], known);
      for_lanes(size, [&](auto d, size_t at) LFM_LAMBDA {
        const auto wanted = hn::LoadU(d, value + at);
        hn::StoreU(hn::Mul(delta_rule ? hn::Sub(wanted, hn::LoadU(d, known + at)) : wanted, hn::Set(d, rate)), d,
                   update + at);
      });
      catch_up(chunk, remains, place + 1, query_dots_[i], result);
      for_lanes(size, [&](auto d, size_t at) LFM_LAMBDA {
        hn::StoreU(hn::MulAdd(hn::LoadU(d, value + at), hn::Set(d, skip), hn::LoadU(d, result + at)), d, out + at);
      });
    }
    if (seen_ + count_ == kChunk) close(chunk, remains, chunk_of(head, first_ + count_).start);
  }

  /// Forms the state after a whole chunk.
  void close(const Chunk& chunk, const Remains& remains, float* state) {
    for (size_t i = 0; i < kChunk; ++i)
      copy_scaled(chunk.updates + i * padded_, remains.updates[i], padded_, by_query_ + i * padded_);
    multiply_rows<true>({keys_, key_size_}, key_size_, matrix_at(by_query_, kChunk, padded_),
                        {chunk.start, remains.start}, {state, padded_});
  }

  const RecurrentBatch& batch_;
  const Recurrence shape_;
  const int64_t position_, tokens_;
  const size_t padded_, key_size_, width_;
  float *const by_query_, *const by_key_, *const queries_;

  /// The batch's tokens in the present chunk, and how many that chunk held before.
  int64_t first_ = 0, count_ = 0, seen_ = 0;
  float* keys_ = nullptr;
  /// Each of those tokens' products with the chunk's keys.
  float query_dots_[kChunk][kChunk] = {}, key_dots_[kChunk][kChunk] = {};
};

void recur_kernel(const RecurrentBatch& batch, int32_t first, int32_t end, int64_t position, int64_t tokens,
                  cpu::Buffer<float>& scratch) {
  constexpr int64_t kCachedFloats = 128 << 10;  // Both states of each sibling should stay in the L2 cache.
  const int32_t members = batch.shape.heads / batch.shape.groups;
  const auto most = static_cast<int32_t>(std::max<int64_t>(kCachedFloats / (2 * batch.shape.chunk_floats()), 1));
  Siblings siblings(batch, position, tokens, scratch);
  for (int32_t last = first; first < end; first = last) {
    last = std::min({end, first + most, (first / members + 1) * members});
    siblings.run(first, last);
  }
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(recur_kernel);

void cpu::recur(const RecurrentBatch& batch, int32_t first, int32_t end, int64_t position, int64_t tokens,
                Buffer<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(recur_kernel)(batch, first, end, position, tokens, scratch);
}

}  // namespace lfm
#endif
