// One layer's keys and values, and attention over them.
#pragma once

#include <span>
#include <vector>

#include "lib/run/cpu/buffer.h"
#include "quant/types.h"

namespace lfm::cpu {

/// Grows a page of positions at a time. In a page, each head has its keys as [value][position] and its values as
/// [position][value], so that both halves of attention add broadcast numbers times contiguous vectors.
class KvCache {
 public:
  static constexpr int64_t kPagePositions = 64;
  /// `attend` takes at most this many queries.
  static constexpr int64_t kQueries = 6;

  struct Query {
    const float* values;
    int64_t first, end;  ///< The positions that it sees. Neither falls from one query to the next.
    float* out;
  };

  /// `type` is F16 or F32. Unless `reach` is zero, what lies further than that before a batch is freed.
  KvCache(Type type, int64_t heads, int64_t head_size, int64_t reach = 0)
      : type_(type), heads_(heads), head_size_(head_size), padded_size_((head_size + 15) / 16 * 16), reach_(reach) {}

  /// Makes room for a batch of positions.
  void reserve(int64_t first, int64_t end);
  /// What the last batch could reach stays until the next call.
  void keep() { kept_ = held_; }
  void return_to_kept() { held_ = kept_; }
  /// Different heads may be stored from different threads.
  void store(int64_t head, int64_t position, const float* key, const float* value) const;
  void attend(int64_t head, std::span<const Query> queries, Buffer<float>& scratch) const;

  Type type() const { return type_; }
  int64_t head_size() const { return head_size_; }
  /// The head size, rounded up to whole vectors.
  int64_t padded_size() const { return padded_size_; }
  /// Of one head's keys, or of its values, in one page.
  size_t half_bytes() const { return (type_ == Type::F32 ? 4 : 2) * kPagePositions * padded_size_; }
  uint8_t* keys(int64_t head, int64_t page) const { return pages_[page].get() + 2 * head * half_bytes(); }
  uint8_t* values(int64_t head, int64_t page) const { return keys(head, page) + half_bytes(); }

 private:
  struct Pages {
    int64_t first = 0, end = 0;
  };

  Type type_;
  int64_t heads_, head_size_, padded_size_, reach_;
  Pages held_, kept_;
  std::vector<Buffer<uint8_t>> pages_;
};

}  // namespace lfm::cpu
