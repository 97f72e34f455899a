// Operations on 32-bit words that a GPU has single instructions for, with plain equivalents for the host.
#pragma once

#include <cstdint>
#include <cstring>

#include "quant/host_device.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace lfm::words {

LFM_HOST_DEVICE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

LFM_HOST_DEVICE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

LFM_HOST_DEVICE float from_half(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = bits & 0x7FFF;
  const float value =
      magnitude >= 0x7C00 ? from_bits(0x7F800000 | magnitude << 13) : from_bits(magnitude << 13) * 0x1p112F;
  return bits >= 0x8000 ? -value : value;
#endif
}

/// Each of the four low nibbles of `picks` names one of the eight bytes of `low` and `high`.
LFM_HOST_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t picks) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, picks);
#else
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= static_cast<uint32_t>(bytes >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
#endif
}

/// `sum` plus the four products of signed bytes.
LFM_HOST_DEVICE int add_products(uint32_t a, uint32_t b, int sum) {
#ifdef __CUDA_ARCH__
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
#else
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  return sum;
#endif
}

template <class T, int kCount>
struct Packet {
  static constexpr int kAlignment = sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16;
  struct alignas(kAlignment) Aligned {
    T values[kCount];
  };

  T values[kCount];

  LFM_HOST_DEVICE T& operator[](int i) { return values[i]; }
  LFM_HOST_DEVICE const T& operator[](int i) const { return values[i]; }

  // These two move in as few instructions as they can, so the address is a multiple of `kAlignment`. On the host,
  // UBSan checks that.
  static LFM_HOST_DEVICE Packet at(const void* from) {
    Packet packet;
#ifdef __CUDA_ARCH__
    const Aligned loaded = *static_cast<const Aligned*>(from);
    LFM_UNROLL
    for (int i = 0; i < kCount; ++i) packet[i] = loaded.values[i];
#else
    memcpy(packet.values, static_cast<const Aligned*>(from)->values, sizeof packet);
#endif
    return packet;
  }

  LFM_HOST_DEVICE void store(void* to) const {
#ifdef __CUDA_ARCH__
    Aligned stored;
    LFM_UNROLL
    for (int i = 0; i < kCount; ++i) stored.values[i] = values[i];
    *static_cast<Aligned*>(to) = stored;
#else
    memcpy(static_cast<Aligned*>(to)->values, values, sizeof values);
#endif
  }

  /// From any address. Values from `available` on are zero.
  static LFM_HOST_DEVICE Packet up_to(const T* from, int available) {
    if (available >= kCount && reinterpret_cast<uintptr_t>(from) % kAlignment == 0) return at(from);
    Packet packet;
    LFM_UNROLL
    for (int i = 0; i < kCount; ++i) packet[i] = i < available ? from[i] : T{};
    return packet;
  }
};

using Quad = Packet<uint32_t, 4>;

}  // namespace lfm::words
