#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace lfm::cpu {

/// Scratch memory, aligned for vectors. Growing it loses its content.
template <class T>
class Buffer {
 public:
  T* get() const { return data_.get(); }

  T* reserve(size_t count) {
    if (count <= capacity_) return get();
    data_.reset();
    capacity_ = 0;
    // Huge pages spare a large buffer its TLB misses, and most of its page faults.
    const size_t bytes = count * sizeof(T), alignment = bytes >= kHugePage ? kHugePage : kLine;
    const size_t rounded = (bytes + alignment - 1) / alignment * alignment;
    data_.reset(static_cast<T*>(std::aligned_alloc(alignment, rounded)));
    if (!data_) throw std::bad_alloc();
    if (alignment == kHugePage) madvise(get(), rounded, MADV_HUGEPAGE);
    capacity_ = count;
    return get();
  }

 private:
  static constexpr size_t kLine = 64, kHugePage = 2 << 20;

  struct Free {
    void operator()(T* data) const { std::free(data); }
  };

  std::unique_ptr<T, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace lfm::cpu
