// All that the backend asks of CUDA. Work is queued in order; only `wait` and `download` wait for it.
#pragma once

#include <functional>
#include <memory>

#include "formats/byte_source.h"
#include "lib/run/cuda/kernels.h"

namespace lfm::cuda {

/// out = left × right, or left × rightᵀ, in float32, for each of `batch` sets of row-major matrices.
struct Gemm {
  struct Operand {
    const void* data;
    int64_t row_stride, batch_stride = 0;  ///< In values.
  };

  Type type;  ///< Of both inputs.
  Operand left, right;
  bool transposes_right;
  float* out;
  int64_t out_row_stride, out_batch_stride;
  int64_t rows, columns, depth, batch = 1;
  bool add = false;
};

struct Capacity {
  int32_t processors;
  int64_t cache_bytes;
};

/// Kernels reach both.
enum class Place : uint8_t { Device, Host };

class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual Capacity capacity() const = 0;

  /// Aligned to 256 bytes. Releasing it waits for queued work. Throws if the memory is not there.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes, Place place) = 0;
  /// `from` may be reused at once.
  virtual void upload(Bytes from, void* to) = 0;
  virtual void download(const void* from, MutableBytes to) = 0;
  virtual void copy(const void* from, void* to, size_t bytes) = 0;
  virtual void wait() = 0;

  virtual void launch(const Kernel& kernel) = 0;
  virtual void multiply(const Gemm& gemm) = 0;

  /// Returns something that queues the kernels that `work` launches, at less cost. `work` does nothing but launch.
  virtual std::function<void()> record(const std::function<void()>& work) = 0;
};

/// The first NVIDIA GPU. Throws, saying why, if this build or this machine cannot use one.
std::unique_ptr<Gpu> open_gpu();

}  // namespace lfm::cuda
