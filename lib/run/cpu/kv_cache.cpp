#include "lib/run/cpu/kv_cache.h"

#include <algorithm>

#include "lib/run/cpu/rows.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/run/cpu/kv_cache.cpp"
#include <hwy/foreach_target.h>

#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

using cpu::KvCache;
constexpr size_t kPage = KvCache::kPagePositions;

template <class Format>
void store_as(const KvCache& cache, int64_t head, int64_t position, const float* key, const float* value) {
  constexpr size_t kBytes = Format::kValueBytes;
  uint8_t* keys = cache.keys(head, position / kPage) + position % kPage * kBytes;
  uint8_t* values = cache.values(head, position / kPage) + position % kPage * cache.padded_size() * kBytes;
  for_lanes(cache.head_size(), [&](auto d, size_t i) LFM_LAMBDA {
    Format::store(d, hn::LoadU(d, value + i), values + i * kBytes);
    HWY_ALIGN uint8_t narrow[kLanes * kBytes];
    Format::store(d, hn::LoadU(d, key + i), narrow);
    for (size_t lane = 0; lane < hn::Lanes(d); ++lane)
      std::memcpy(keys + (i + lane) * kPage * kBytes, narrow + lane * kBytes, kBytes);
  });
}

/// Rows of floats, `stride` apart.
struct FloatRows {
  float* data;
  size_t stride;
};

/// A matrix in the cache, and the one that is read after it.
struct CachedMatrix {
  const uint8_t *data, *next;
  size_t rows, columns;
};

/// `kVectors` vectors of `out = (add ? out : 0) + left × right`, from column `first` on.
template <class Format, size_t kRows, size_t kVectors>
HWY_INLINE void multiply_strip(FloatRows left, const CachedMatrix& right, size_t first, bool add, FloatRows out) {
  constexpr size_t kBytes = Format::kValueBytes;
  VF sums[kRows * kVectors];
  const auto at = [&](size_t i)
                      LFM_LAMBDA { return out.data + i / kVectors * out.stride + first + i % kVectors * kLanes; };
  repeat<kRows * kVectors>([&](size_t i) LFM_LAMBDA { sums[i] = add ? hn::Load(df, at(i)) : hn::Zero(df); });
  for (size_t k = 0, offset = first * kBytes; k < right.rows; ++k, offset += right.columns * kBytes) {
    repeat<(kVectors * kLanes * kBytes + 63) / 64>(
        [&](size_t line) LFM_LAMBDA { __builtin_prefetch(right.next + offset + 64 * line); });
    VF row[kVectors];
    repeat<kVectors>([&](size_t v)
                         LFM_LAMBDA { row[v] = Format::load(df, right.data + offset + v * kLanes * kBytes); });
    repeat<kRows>([&](size_t r) LFM_LAMBDA {
      const VF factor = hn::Set(df, left.data[r * left.stride + k]);
      repeat<kVectors>([&](size_t v)
                           LFM_LAMBDA { sums[r * kVectors + v] = hn::MulAdd(factor, row[v], sums[r * kVectors + v]); });
    });
  }
  repeat<kRows * kVectors>([&](size_t i) LFM_LAMBDA { hn::Store(sums[i], df, at(i)); });
}

template <class Format, size_t kRows>
HWY_NOINLINE void multiply_cached(FloatRows left, CachedMatrix right, bool add, FloatRows out) {
  constexpr size_t kVectors = kLanes == 16 || kRows <= 2 ? 4 : 2;  // As many as the registers hold.
  size_t first = 0;
  for (; first + kVectors * kLanes <= right.columns; first += kVectors * kLanes)
    multiply_strip<Format, kRows, kVectors>(left, right, first, add, out);
  for (; first < right.columns; first += kLanes) multiply_strip<Format, kRows, 1>(left, right, first, add, out);
}

template <class Format, size_t kRows>
HWY_NOINLINE void attend_as(const KvCache& cache, int64_t head, const KvCache::Query* queries,
                            cpu::Buffer<float>& scratch) {
  const size_t size = cache.head_size(), padded = cache.padded_size();
  const size_t positions = queries[kRows - 1].positions, pages = (positions + kPage - 1) / kPage;
  const size_t score_stride = pages * kPage + 16;  // The extra line keeps the rows out of one another's cache sets.
  const FloatRows vectors{scratch.reserve(kRows * (padded + score_stride)), padded};
  float* scores = vectors.data + kRows * padded;
  const auto copy_scaled = [&](const float* from, float factor, float* to) LFM_LAMBDA {
    for_lanes(size, [&](auto d, size_t i)
                        LFM_LAMBDA { hn::StoreU(hn::Mul(hn::LoadU(d, from + i), hn::Set(d, factor)), d, to + i); });
  };
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  for (size_t r = 0; r < kRows; ++r) copy_scaled(queries[r].values, scale, vectors.data + r * padded);
  for (size_t page = 0; page < pages; ++page) {
    const uint8_t* next = page + 1 < pages ? cache.keys(head, page + 1) : cache.values(head, 0);
    multiply_cached<Format, kRows>(vectors, {cache.keys(head, page), next, size, kPage}, false,
                                   {scores + page * kPage, score_stride});
  }
  float totals[kRows];
  for (size_t r = 0; r < kRows; ++r) {
    float* row = scores + r * score_stride;
    totals[r] = cpu::exponentiate(row, queries[r].positions);
    std::fill(row + queries[r].positions, row + positions, 0.0F);
  }
  for (size_t page = 0; page < pages; ++page) {
    const CachedMatrix values{cache.values(head, page), cache.values(head, std::min(page + 1, pages - 1)),
                              std::min(kPage, positions - page * kPage), padded};
    multiply_cached<Format, kRows>({scores + page * kPage, score_stride}, values, page > 0, vectors);
  }
  for (size_t r = 0; r < kRows; ++r) copy_scaled(vectors.data + r * padded, 1 / totals[r], queries[r].out);
}

template <class Visit>
HWY_INLINE void visit_cache_format(const KvCache& cache, const Visit& visit) {
  visit_among<FloatFormat<Type::F16>, FloatFormat<Type::F32>>(cache.type(), visit);
}

void store_kernel(const KvCache& cache, int64_t head, int64_t position, const float* key, const float* value) {
  visit_cache_format(cache,
                     [&]<class Format>(Format) HWY_ATTR { store_as<Format>(cache, head, position, key, value); });
}

void attend_kernel(const KvCache& cache, int64_t head, std::span<const KvCache::Query> queries,
                   cpu::Buffer<float>& scratch) {
  visit_cache_format(cache, [&]<class Format>(Format) HWY_ATTR {
    unroll<KvCache::kQueries>([&](auto i) LFM_LAMBDA {
      if (queries.size() == i + 1) attend_as<Format, decltype(i)::value + 1>(cache, head, queries.data(), scratch);
    });
  });
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(store_kernel);
HWY_EXPORT(attend_kernel);

void cpu::KvCache::reserve(int64_t positions) {
  const size_t page_bytes = 2 * heads_ * half_bytes();
  while (std::ssize(pages_) * kPagePositions < positions)
    std::memset(pages_.emplace_back().reserve(page_bytes), 0, page_bytes);
}

void cpu::KvCache::store(int64_t head, int64_t position, const float* key, const float* value) const {
  HWY_DYNAMIC_DISPATCH(store_kernel)(*this, head, position, key, value);
}

void cpu::KvCache::attend(int64_t head, std::span<const Query> queries, Buffer<float>& scratch) const {
  HWY_DYNAMIC_DISPATCH(attend_kernel)(*this, head, queries, scratch);
}

}  // namespace lfm
#endif
