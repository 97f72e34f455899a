#pragma once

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
    data_.reset(static_cast<T*>(std::aligned_alloc(kAlignment, (count * sizeof(T) / kAlignment + 1) * kAlignment)));
    if (!data_) throw std::bad_alloc();
    capacity_ = count;
    return get();
  }

 private:
  static constexpr size_t kAlignment = 64;

  struct Free {
    void operator()(T* data) const { std::free(data); }
  };

  std::unique_ptr<T, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace lfm::cpu
