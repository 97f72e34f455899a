// What the backend keeps on the GPU: the program's weights, and buffers that grow.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "lib/run/cuda/gpu.h"
#include "lib/run/program.h"

namespace lfm::cuda {

class Memory {
 public:
  struct Buffer {
    Place place = Place::Device;
    std::shared_ptr<std::byte> data;
    size_t bytes = 0;
  };

  explicit Memory(Gpu& gpu) : gpu_(gpu) {}

  /// Room for `count` values. A buffer that has to grow moves, with its content.
  template <class T>
  T* reserve(Buffer& buffer, size_t count) {
    if (count * sizeof(T) > buffer.bytes) grow(buffer, std::max(count * sizeof(T), buffer.bytes + buffer.bytes / 2));
    return reinterpret_cast<T*>(buffer.data.get());
  }

  Typed reserve(Buffer& buffer, Type type, size_t values) {
    return {reserve<std::byte>(buffer, bytes_for(type, values)), type};
  }

  template <class T>
  T* upload(Buffer& buffer, std::span<const T> values) {
    T* to = reserve<T>(buffer, values.size());
    gpu_.upload(std::as_bytes(values), to);
    return to;
  }

  /// The device's copy, made on first use. Null for an empty vector.
  const float* of(const Vector& vector);
  Weights of(const Matrix& matrix) {
    return stacked(1, [&](size_t) -> const Matrix& { return matrix; });
  }
  /// One matrix of all experts.
  Weights of(const RoutedStep& step, Matrix DenseStep::* which) {
    return stacked(step.experts.size(), [&](size_t expert) -> const Matrix& { return step.experts[expert].*which; });
  }

  /// Rises with every allocation. Recorded kernels hold addresses, so they are valid for one generation.
  int64_t generation() const { return generation_; }

 private:
  void grow(Buffer& buffer, size_t bytes);
  Weights stacked(size_t count, const std::function<const Matrix&(size_t)>& matrix);

  Gpu& gpu_;
  std::unordered_map<const void*, Buffer> copies_;
  Buffer unsplit_;
  int64_t generation_ = 0;
};

}  // namespace lfm::cuda
