#include "lib/run/cpu/kv_cache.h"

#include <algorithm>

#include "lib/run/cpu/rows.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/run/cpu/kv_cache.cpp"
#include <hwy/foreach_target.h>

#include "lib/run/cpu/tile-inl.h"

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

template <class Format, size_t kRows>
HWY_NOINLINE void attend_as(const KvCache& cache, int64_t head, const KvCache::Query* queries,
                            cpu::Buffer<float>& scratch) {
  const size_t size = cache.head_size(), padded = cache.padded_size();
  // Pages and positions count from the first page that any of the queries sees.
  const size_t skipped = queries[0].first / kPage, positions = queries[kRows - 1].end - skipped * kPage,
               pages = (positions + kPage - 1) / kPage;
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
    const uint8_t* next = page + 1 < pages ? cache.keys(head, skipped + page + 1) : cache.values(head, skipped);
    multiply_cached<Format, kRows>(vectors, {cache.keys(head, skipped + page), next, size, kPage}, {},
                                   {scores + page * kPage, score_stride});
  }
  float totals[kRows];
  for (size_t r = 0; r < kRows; ++r) {
    float* row = scores + r * score_stride;
    const size_t first = queries[r].first - skipped * kPage, end = queries[r].end - skipped * kPage;
    totals[r] = cpu::exponentiate(row + first, end - first);
    std::fill(row, row + first, 0.0F);
    std::fill(row + end, row + positions, 0.0F);
  }
  for (size_t page = 0; page < pages; ++page) {
    const CachedMatrix values{cache.values(head, skipped + page),
                              cache.values(head, skipped + std::min(page + 1, pages - 1)),
                              std::min(kPage, positions - page * kPage), padded};
    multiply_cached<Format, kRows>({scores + page * kPage, score_stride}, values, {page > 0 ? vectors.data : nullptr},
                                   vectors);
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

void cpu::KvCache::reserve(int64_t first, int64_t end) {
  const size_t page_bytes = 2 * heads_ * half_bytes();
  held_ = {reach_ > 0 ? std::max<int64_t>(first - reach_, 0) / kPagePositions : 0, (end - 1) / kPagePositions + 1};
  if (std::ssize(pages_) < held_.end) pages_.resize(held_.end);
  for (int64_t page = 0; page < held_.first; ++page) {
    if (page < kept_.first || page >= kept_.end) pages_[page] = {};
  }
  for (int64_t page = first / kPagePositions; page < held_.end; ++page) {
    if (pages_[page].get() == nullptr) std::memset(pages_[page].reserve(page_bytes), 0, page_bytes);
  }
}

void cpu::KvCache::store(int64_t head, int64_t position, const float* key, const float* value) const {
  HWY_DYNAMIC_DISPATCH(store_kernel)(*this, head, position, key, value);
}

void cpu::KvCache::attend(int64_t head, std::span<const Query> queries, Buffer<float>& scratch) const {
  HWY_DYNAMIC_DISPATCH(attend_kernel)(*this, head, queries, scratch);
}

}  // namespace lfm
#endif
