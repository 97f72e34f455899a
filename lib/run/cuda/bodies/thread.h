// What all kernels share. They reach CUDA only through a `Thread`, so that tests can run them on simulated threads:
//   index, block_x, block_y      where the thread is
//   shared                       the block's `Grid::shared_floats`
//   await_inputs()               waits for earlier kernels; before it, a kernel may only prefetch, and read weights
//   prefetch(address, bytes)     starts moving memory into the cache
//   sync()                       waits for the whole block
//   exchange(value, mask)        the value of the warp's lane `lane ^ mask`
//   warp_max(number)             the largest of the warp's unsigned numbers
//   narrow(a, b, type)           the bits of the nearest F16 or BF16 of each, `a` in the low half
//   exp2(x)                      2^x, to about 22 bits
//   copy(to, from, is_real)      starts moving 16 bytes, or else zeros, to shared memory
//   await_copies()               waits for this thread's copies
//   load_tiles<kTransposed>(row) PTX's ldmatrix.x4
//   multiply<kType>(a, b, sums)  PTX's mma.m16n8k16
#pragma once

#include <cmath>

#include "lib/run/cuda/kernels.h"
#include "quant/sixteen.h"

#ifdef __CUDACC__
#define LFM_DEVICE __device__ __forceinline__
#else
#define LFM_DEVICE inline
#endif

namespace lfm::cuda {

using words::bits_of, words::from_bits, words::Packet, words::Quad;

LFM_DEVICE int lesser(int a, int b) { return a < b ? a : b; }
LFM_DEVICE int greater(int a, int b) { return a > b ? a : b; }

/// For numbers up to some thousands. A GPU takes long over a division of integers.
LFM_DEVICE int quotient(int a, int b) {
#ifdef __CUDA_ARCH__
  return static_cast<int>(__fdividef(static_cast<float>(a) + 0.5F, static_cast<float>(b)));
#else
  return a / b;
#endif
}

LFM_DEVICE float silu(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1 + __expf(-x));
#else
  return x * sigmoid(x);
#endif
}

LFM_DEVICE sixteen::Row row_of(const Weights& weights, int row) {
  const Weights one = weights.slice(row, 1);
  return {one.bodies, one.rests, one.columns};
}

template <class Thread>
LFM_DEVICE void store(float value, Typed to, int64_t index) {
  if (to.type == Type::F32) {
    static_cast<float*>(to.data)[index] = value;
  } else {
    static_cast<uint16_t*>(to.data)[index] = static_cast<uint16_t>(Thread::narrow(value, 0, to.type));
  }
}

template <class Thread, int kCount>
LFM_DEVICE Packet<uint32_t, kCount / 2> narrowed(const Packet<float, kCount>& values, Type type) {
  Packet<uint32_t, kCount / 2> pairs;
  LFM_UNROLL
  for (int i = 0; i < kCount / 2; ++i) pairs[i] = Thread::narrow(values[2 * i], values[2 * i + 1], type);
  return pairs;
}

/// Stores those of `values` that lie in a row of `columns`, from `column` on.
template <class Thread, int kCount>
LFM_DEVICE void store_in_row(const Packet<float, kCount>& values, Typed to, int64_t row, int column, int columns) {
  const int64_t index = row * columns + column;
  if (columns % kCount != 0) {
    LFM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (column + i < columns) store<Thread>(values[i], to, index + i);
    }
  } else if (to.type == Type::F32) {
    values.store(static_cast<float*>(to.data) + index);
  } else {
    narrowed<Thread>(values, to.type).store(static_cast<uint16_t*>(to.data) + index);
  }
}

/// Over the lanes whose numbers differ only in the bits from `first_mask` up to, but not including, `end_mask`.
template <bool kMax = false, class Thread>
LFM_DEVICE float warp_reduce(Thread& thread, float value, int first_mask = 1, int end_mask = kWarp) {
  LFM_UNROLL
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    if (mask < first_mask || mask >= end_mask) continue;
    const float other = thread.exchange(value, mask);
    value = kMax ? fmaxf(value, other) : value + other;
  }
  return value;
}

/// Uses the first `kWarp` shared floats.
template <int kThreads, bool kMax = false, class Thread>
LFM_DEVICE float block_reduce(Thread& thread, float value) {
  value = warp_reduce<kMax>(thread, value);
  thread.sync();
  if (thread.index % kWarp == 0) thread.shared[thread.index / kWarp] = value;
  thread.sync();
  value = thread.shared[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp)
    value = kMax ? fmaxf(value, thread.shared[warp]) : value + thread.shared[warp];
  return value;
}

LFM_DEVICE float norm_scale(float squares, int count, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(count) + epsilon);
}

/// One row of an `Input`, which the whole block opens together.
struct InputRow {
  const float *values, *gain;
  float scale;

  LFM_DEVICE float operator[](int column) const {
    return gain == nullptr ? values[column] : values[column] * scale * gain[column];
  }
};

/// What becomes of a product whose place holds `held`.
LFM_DEVICE float merged(float product, const Output& output, int column, float held) {
  if (output.bias != nullptr) product += output.bias[column];
  if (output.squared_relu) product = product < 0 ? 0 : product * product;
  // The second term keeps the cap from hiding an overflow.
  if (output.cap > 0) product = output.cap * tanhf(product / output.cap) + 0 * product;
  return output.merge == Merge::Add ? product + held : output.merge == Merge::Times ? product * held : product;
}

LFM_DEVICE float held_at(const Output& output, int64_t index) {
  return output.merge == Merge::Replace ? 0 : output.data[index];
}

LFM_DEVICE void merge(float product, const Output& output, int64_t index, int column) {
  output.data[index] = merged(product, output, column, held_at(output, index));
}

}  // namespace lfm::cuda
