// Decodes sixteen values of any type without vectors, for GPU threads. The host runs the same code in tests, where it
// must equal the SIMD decoders bit for bit.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "quant/host_device.h"
#include "quant/types.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace lfm::sixteen {

LFM_HOST_DEVICE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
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

/// `kCount` words at an address that is a multiple of `kAlignment`, with the widest loads that allows.
template <int kAlignment, int kCount = 4>
struct Words {
  uint32_t word[kCount];

  LFM_HOST_DEVICE explicit Words(const uint8_t* from) {
#ifdef __CUDA_ARCH__
    struct alignas(kAlignment) Piece {
      uint8_t bytes[kAlignment];
    } pieces[4 * kCount / kAlignment];
    LFM_UNROLL
    for (int i = 0; i < 4 * kCount / kAlignment; ++i) pieces[i] = reinterpret_cast<const Piece*>(from)[i];
    memcpy(word, pieces, sizeof word);
#else
    memcpy(word, from, sizeof word);
#endif
  }

  LFM_HOST_DEVICE int bits(int byte, int shift, int mask) const {
    return static_cast<int>(word[byte / 4] >> shift >> 8 * (byte % 4)) & mask;
  }
};

LFM_HOST_DEVICE uint16_t u16_at(const uint8_t* from) { return *reinterpret_cast<const uint16_t*>(from); }
LFM_HOST_DEVICE float half_at(const uint8_t* from) { return from_half(u16_at(from)); }

/// A small integer as a float, without the conversion instruction, which a GPU runs at a fraction of its full rate.
LFM_HOST_DEVICE float centered(int code, int zero) {
  return from_bits(0x4B000000 | code) - (0x1p23F + static_cast<float>(zero));
}

/// Entry `index` of sixteen bytes. A table in memory would be read once for each distinct index in a warp.
LFM_HOST_DEVICE int table_entry(uint64_t low, uint64_t high, int index) {
  return static_cast<int>((index < 8 ? low : high) >> 8 * (index % 8)) & 0xFF;
}
LFM_HOST_DEVICE int iq4_level(int code) { return table_entry(0x766A5D4F3F2D1801, 0xF1D9C5B5A6998D81, code); }

template <int kBits, bool kAffine>
LFM_HOST_DEVICE void nibble_block(const uint8_t* row, int piece, float* out) {
  constexpr int kHead = (kAffine ? 4 : 2) + (kBits - 4) * 4;
  const uint8_t* block = row + piece / 2 * (kHead + 16);
  const Words<kAffine ? 4 : 2> low(block + kHead);
  const int fifth = kBits == 5 ? u16_at(block + kHead - 4 + piece % 2 * 2) : 0;
  const float scale = half_at(block), offset = kAffine ? half_at(block + 2) : 0;
  LFM_UNROLL
  for (int i = 0; i < 16; ++i) {
    out[i] = scale * centered(low.bits(i, piece % 2 * 4, 15) | (fifth >> i & 1) << 4, kAffine ? 0 : 1 << (kBits - 1)) +
             offset;
  }
}

template <int kBits>
LFM_HOST_DEVICE void affine_k(const uint8_t* row, int piece, float* out) {
  const uint8_t* block = row + piece / 16 * (16 + 32 * kBits);
  const int group = piece % 16 / 2, lane = piece % 2 * 16, shift = group % 4 * 8;
  const Words<16> head(block), low(block + 32 * kBits - 112 + group / 2 * 32 + lane), high(block + 16 + lane);
  const uint32_t a = head.word[1] >> shift, b = head.word[2] >> shift, c = head.word[3] >> shift;
  const float scale = from_half(head.word[0] & 0xFFFF) * centered(group < 4 ? a & 63 : (c & 15) | (a >> 2 & 48), 0);
  const float minimum = from_half(head.word[0] >> 16) * centered(group < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48), 0);
  LFM_UNROLL
  for (int i = 0; i < 16; ++i)
    out[i] =
        scale * centered(low.bits(i, group % 2 * 4, 15) | (kBits == 5 ? high.bits(i, group, 1) << 4 : 0), 0) - minimum;
}

/// Values 16 * piece and on of a row that starts on a multiple of its blocks' own alignment. Rows of floats may be
/// of any length: values from `length` on are zero.
template <Type kType>
LFM_HOST_DEVICE void decode(const uint8_t* row, int piece, int length, float* out) {
  [[maybe_unused]] const int group = piece % 16, lane = piece % 2 * 16, layer = group % 8 / 2;
  if constexpr (kType == Type::F32) {
    LFM_UNROLL
    for (int i = 0; i < 16; ++i)
      out[i] = 16 * piece + i < length ? reinterpret_cast<const float*>(row)[16 * piece + i] : 0;
  } else if constexpr (kType == Type::F16 || kType == Type::BF16) {
    const auto widen = [](uint32_t bits) { return kType == Type::F16 ? from_half(bits) : from_bits(bits << 16); };
    if (length % 16 == 0) {
      const Words<16, 8> values(row + 32 * piece);
      LFM_UNROLL
      for (int i = 0; i < 16; ++i) out[i] = widen(values.bits(2 * i, 0, 0xFFFF));
    } else {
      LFM_UNROLL
      for (int i = 0; i < 16; ++i) out[i] = 16 * piece + i < length ? widen(u16_at(row + 32 * piece + 2 * i)) : 0;
    }
  } else if constexpr (kType == Type::Q8_0) {
    const uint8_t* block = row + piece / 2 * 34;
    const Words<2> codes(block + 2 + lane);
    const float scale = half_at(block);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) out[i] = scale * centered(codes.bits(i, 0, 255) ^ 128, 128);
  } else if constexpr (kType == Type::Q4_0 || kType == Type::Q4_1) {
    nibble_block<4, kType == Type::Q4_1>(row, piece, out);
  } else if constexpr (kType == Type::Q5_0 || kType == Type::Q5_1) {
    nibble_block<5, kType == Type::Q5_1>(row, piece, out);
  } else if constexpr (kType == Type::Q4_K || kType == Type::Q5_K) {
    affine_k<kType == Type::Q4_K ? 4 : 5>(row, piece, out);
  } else if constexpr (kType == Type::Q2_K) {
    const uint8_t* block = row + piece / 16 * 84;
    const Words<4> codes(block + 16 + group / 8 * 32 + lane);
    const float scale = half_at(block + 80) * centered(block[group] & 15, 0),
                minimum = half_at(block + 82) * centered(block[group] >> 4, 0);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) out[i] = scale * centered(codes.bits(i, 2 * layer, 3), 0) - minimum;
  } else if constexpr (kType == Type::Q3_K) {
    const uint8_t* block = row + piece / 16 * 110;
    const Words<2> high(block + lane), low(block + 32 + group / 8 * 32 + lane);
    const int steps = (block[96 + group % 8] >> group / 8 * 4 & 15) | (block[104 + group % 4] >> group / 4 * 2 & 3)
                                                                          << 4;
    const float scale = half_at(block + 108) * centered(steps, 32);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i)
      out[i] = scale * centered(low.bits(i, 2 * layer, 3) | high.bits(i, group / 2, 1) << 2, 4);
  } else if constexpr (kType == Type::Q6_K) {
    const uint8_t* block = row + piece / 16 * 210;
    const Words<2> low(block + group / 8 * 64 + group % 4 * 16), high(block + 128 + group / 8 * 32 + lane);
    const float scale = half_at(block + 208) * centered(block[192 + group] ^ 128, 128);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i)
      out[i] = scale * centered(low.bits(i, layer / 2 * 4, 15) | high.bits(i, 2 * layer, 3) << 4, 32);
  } else if constexpr (kType == Type::IQ4_NL || kType == Type::IQ4_XS) {
    constexpr bool kSmall = kType == Type::IQ4_NL;
    const uint8_t* block = row + (kSmall ? piece / 2 * 18 : piece / 16 * 136);
    const Words<kSmall ? 2 : 8> codes(block + (kSmall ? 2 : 8 + group / 2 * 16));
    float scale = half_at(block);
    if (!kSmall)
      scale *= centered(
          (block[4 + group / 4] >> group / 2 % 2 * 4 & 15) | (u16_at(block + 2) >> group / 2 * 2 & 3) << 4, 32);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) out[i] = scale * centered(iq4_level(codes.bits(i, piece % 2 * 4, 15)), 128);
  } else {
    static_assert(kType == Type::MXFP4);
    const uint8_t* block = row + piece / 2 * 17;
    const Words<1> codes(block + 1);
    const float scale = from_bits(block[0] < 2 ? 0x200000U << block[0] : (block[0] - 1U) << 23);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i)
      out[i] =
          scale * centered(table_entry(0x1C18161413121110, 0x04080A0C0D0E0F10, codes.bits(i, piece % 2 * 4, 15)), 16);
  }
}

template <Type kId>
struct Tag {
  static constexpr Type kType = kId;
};

template <Type... kTypes, class Visit>
bool visit_among(Type type, const Visit& visit) {
  return ((type == kTypes && (visit(Tag<kTypes>()), true)) || ...);
}

/// Calls `visit(Tag<type>())`. False for a type that has no decoder here.
template <class Visit>
bool visit_type(Type type, const Visit& visit) {
  return visit_among<Type::F32, Type::F16, Type::BF16, Type::Q8_0, Type::Q4_0, Type::Q4_1, Type::Q5_0, Type::Q5_1,
                     Type::Q2_K, Type::Q3_K, Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::IQ4_NL, Type::IQ4_XS,
                     Type::MXFP4>(type, visit);
}

}  // namespace lfm::sixteen
