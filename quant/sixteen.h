// Decodes any type in pieces of sixteen values, without vectors, for GPU threads. The host runs the same code in tests,
// where it must equal the SIMD decoders bit for bit.
//
// Most blocks have a size that leaves the next one unaligned. So a GPU keeps each block in two places: its body, a
// multiple of 16 bytes, and the rest. A thread loads a `Unit`, which is as many pieces as share their bytes.
#pragma once

#include "quant/types.h"
#include "quant/words.h"

namespace lfm::sixteen {

using words::from_bits, words::from_half, words::Packet, words::permute, words::Quad;

/// Where the body lies in a block as files store it.
struct Split {
  int body_at, body_bytes, rest_bytes;
};

inline Split split_of(Type type) {
  const int bytes = info(type).block_bytes, rest = is_quantized(type) ? bytes % 16 : 0;
  const bool rest_is_last = type == Type::Q2_K || type == Type::Q3_K || type == Type::Q6_K;
  return {rest_is_last ? 0 : rest, bytes - rest, rest};
}

struct Row {
  const uint8_t *bodies, *rests;
  int length;  ///< Rows of floats may end within a piece, whose other values are then zero.
};

/// A piece's values are scale * (code - kZero) - minimum. Each code is a signed byte. Only a unit that is
/// `kAffine` has a minimum.
struct Codes {
  Quad bytes;
  float scale, minimum = 0;
};

/// The `kBits` bits at `shift` in each byte.
template <int kBits>
LFM_HOST_DEVICE Quad field(const Quad& from, int shift) {
  Quad result;
  LFM_UNROLL
  for (int i = 0; i < 4; ++i) result[i] = from[i] >> shift & 0x01010101U * ((1 << kBits) - 1);
  return result;
}

LFM_HOST_DEVICE Quad join(Quad low, const Quad& high, int shift) {
  LFM_UNROLL
  for (int i = 0; i < 4; ++i) low[i] |= high[i] << shift;
  return low;
}

/// Replaces each byte by that entry of sixteen. A table in memory would be read once for each distinct index in a warp.
LFM_HOST_DEVICE Quad look_up(Quad codes, const Quad& table) {
  LFM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t picks = permute(codes[i] | codes[i] >> 4, 0, 0x20);
    codes[i] =
        permute(permute(table[0], table[1], picks), permute(table[2], table[3], picks), 0x3210 | (picks >> 1 & 0x4444));
  }
  return codes;
}

LFM_HOST_DEVICE Quad iq4_levels(const Quad& codes) {
  return look_up(codes, {{0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535}});
}

LFM_HOST_DEVICE uint16_t u16_at(const uint8_t* from) { return Packet<uint16_t, 1>::at(from)[0]; }

/// The types with blocks of 32. A unit is a block.
template <Type kType>
struct Unit {
  static constexpr bool kAffine = kType == Type::Q4_1 || kType == Type::Q5_1,
                        kFive = kType == Type::Q5_0 || kType == Type::Q5_1;
  static constexpr int kPieces = 2, kZero = kType == Type::Q4_0 ? 8 : kType == Type::Q5_0 ? 16 : 0;
  static constexpr int kQuads = kType == Type::Q8_0 ? 2 : 1, kHalves = (kAffine ? 2 : 1) + (kFive ? 2 : 0);

  static LFM_HOST_DEVICE int piece(int unit, int j) { return 2 * unit + j; }

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    LFM_UNROLL
    for (int i = 0; i < kQuads; ++i) body[i] = Quad::at(row.bodies + 16 * (kQuads * unit + i));
    LFM_UNROLL
    for (int i = 0; i < kHalves; ++i)
      rest[i] = kType == Type::MXFP4 ? row.rests[unit] : u16_at(row.rests + 2 * (kHalves * unit + i));
  }

  LFM_HOST_DEVICE Codes codes(int /*unit*/, int j) const {
    if constexpr (kType == Type::Q8_0) {
      return {body[j], from_half(rest[0])};
    } else if constexpr (kType == Type::IQ4_NL) {
      return {iq4_levels(field<4>(body[0], 4 * j)), from_half(rest[0])};
    } else if constexpr (kType == Type::MXFP4) {
      return {look_up(field<4>(body[0], 4 * j), {{0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC}}),
              from_bits(rest[0] < 2 ? 0x200000U << rest[0] : (rest[0] - 1U) << 23)};
    } else {
      Codes result{field<4>(body[0], 4 * j), from_half(rest[0])};
      if constexpr (kAffine) result.minimum = -from_half(rest[1]);
      if constexpr (kFive) {
        LFM_UNROLL
        for (int i = 0; i < 4; ++i)  // The product spreads four bits over four bytes.
          result.bytes[i] |= (rest[kHalves - 2 + j] >> 4 * i & 15U) * 0x02040810U & 0x10101010U;
      }
      return result;
    }
  }

  Quad body[kQuads];
  uint32_t rest[kHalves];
};

/// A quarter of a block of 256: four pieces in a row.
struct Quarter {
  static constexpr int kPieces = 4;
  static LFM_HOST_DEVICE int piece(int unit, int j) { return 4 * unit + j; }
};

/// A quarter of a block of 256: every other piece of one half.
struct Alternate {
  static constexpr int kPieces = 4;
  static LFM_HOST_DEVICE int piece(int unit, int j) { return (unit >> 1) * 8 + (unit & 1) + 2 * j; }
  static LFM_HOST_DEVICE int half_of(int unit) { return unit >> 1 & 1; }
  /// Piece j's byte, of the eight that its half has.
  static LFM_HOST_DEVICE uint8_t byte_of(const Packet<uint32_t, 2>& bytes, int unit, int j) {
    return static_cast<uint8_t>(bytes[j / 2] >> 8 * (unit & 1) >> 16 * (j % 2));
  }
};

template <Type kType>
  requires(kType == Type::Q4_K || kType == Type::Q5_K)
struct Unit<kType> : Quarter {
  static constexpr bool kAffine = true, kFive = kType == Type::Q5_K;
  static constexpr int kZero = 0;

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    const uint8_t* block = row.bodies + (unit >> 2) * (kFive ? 176 : 144);
    head = Quad::at(block);
    LFM_UNROLL
    for (int i = 0; i < 2; ++i) {
      body[i] = Quad::at(block + (kFive ? 48 : 16) + 32 * (unit & 3) + 16 * i);
      if constexpr (kFive) body[2 + i] = Quad::at(block + 16 + 16 * i);
    }
  }

  LFM_HOST_DEVICE Codes codes(int unit, int j) const {
    const int shift = 16 * (unit & 1);
    const uint32_t a = head[1] >> shift, b = head[2] >> shift, c = head[3] >> shift;
    const uint32_t scales = (unit & 2) == 0 ? a & 0x3F3F : (c & 0x0F0F) | (a >> 2 & 0x3030),
                   minimums = (unit & 2) == 0 ? b & 0x3F3F : (c >> 4 & 0x0F0F) | (b >> 2 & 0x3030);
    Quad bytes = field<4>(body[j % 2], j / 2 * 4);
    if constexpr (kFive) bytes = join(bytes, field<1>(body[2 + j % 2], 2 * (unit & 3) + j / 2), 4);
    return {bytes, from_half(head[0] & 0xFFFF) * static_cast<float>(scales >> j / 2 * 8 & 63),
            from_half(head[0] >> 16) * static_cast<float>(minimums >> j / 2 * 8 & 63)};
  }

  Quad head, body[kFive ? 4 : 2];
};

template <>
struct Unit<Type::IQ4_XS> : Quarter {
  static constexpr bool kAffine = false;
  static constexpr int kZero = 0;

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    LFM_UNROLL
    for (int i = 0; i < 2; ++i) body[i] = Quad::at(row.bodies + 32 * unit + 16 * i);
    rest = Packet<uint32_t, 2>::at(row.rests + (unit >> 2) * 8);
  }

  LFM_HOST_DEVICE Codes codes(int unit, int j) const {
    const int group = 2 * (unit & 3) + j / 2,
              steps = static_cast<int>((rest[1] >> 4 * group & 15) | (rest[0] >> 16 >> 2 * group & 3) << 4);
    return {iq4_levels(field<4>(body[j / 2], j % 2 * 4)), from_half(rest[0] & 0xFFFF) * static_cast<float>(steps - 32)};
  }

  Quad body[2];
  Packet<uint32_t, 2> rest;
};

template <>
struct Unit<Type::Q2_K> : Alternate {
  static constexpr bool kAffine = true;
  static constexpr int kZero = 0;

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    const uint8_t* block = row.bodies + (unit >> 2) * 80;
    body = Quad::at(block + 16 + 16 * (unit & 3));
    steps = Packet<uint32_t, 2>::at(block + 8 * half_of(unit));
    rest = Packet<uint32_t, 1>::at(row.rests + (unit >> 2) * 4)[0];
  }

  LFM_HOST_DEVICE Codes codes(int unit, int j) const {
    const int both = byte_of(steps, unit, j);
    return {field<2>(body, 2 * j), from_half(rest & 0xFFFF) * static_cast<float>(both & 15),
            from_half(rest >> 16) * static_cast<float>(both >> 4)};
  }

  Quad body;
  Packet<uint32_t, 2> steps;
  uint32_t rest;
};

template <>
struct Unit<Type::Q3_K> : Alternate {
  static constexpr bool kAffine = false;
  static constexpr int kZero = 4;

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    const uint8_t* block = row.bodies + (unit >> 2) * 96;
    high = Quad::at(block + 16 * (unit & 1));
    low = Quad::at(block + 32 + 16 * (unit & 3));
    LFM_UNROLL
    for (int i = 0; i < 7; ++i) rest[i] = u16_at(row.rests + (unit >> 2) * 14 + 2 * i);
  }

  LFM_HOST_DEVICE Codes codes(int unit, int j) const {
    const int shift = 8 * (unit & 1) + 4 * half_of(unit),
              steps = static_cast<int>((rest[j] >> shift & 15) | (rest[4 + j % 2] >> shift >> j / 2 * 2 & 3) << 4);
    return {join(field<2>(low, 2 * j), field<1>(high, 4 * half_of(unit) + j), 2),
            from_half(rest[6]) * static_cast<float>(steps - 32)};
  }

  Quad low, high;
  uint32_t rest[7];
};

template <>
struct Unit<Type::Q6_K> : Alternate {
  static constexpr bool kAffine = false;
  static constexpr int kZero = 32;

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    const uint8_t* block = row.bodies + (unit >> 2) * 208;
    LFM_UNROLL
    for (int i = 0; i < 2; ++i) low[i] = Quad::at(block + 64 * half_of(unit) + 16 * (unit & 1) + 32 * i);
    high = Quad::at(block + 128 + 16 * (unit & 3));
    steps = Packet<uint32_t, 2>::at(block + 192 + 8 * half_of(unit));
    scale = u16_at(row.rests + (unit >> 2) * 2);
  }

  LFM_HOST_DEVICE Codes codes(int unit, int j) const {
    return {join(field<4>(low[j % 2], j / 2 * 4), field<2>(high, 2 * j), 4),
            from_half(scale) * static_cast<float>(static_cast<int8_t>(byte_of(steps, unit, j)))};
  }

  Quad low[2], high;
  Packet<uint32_t, 2> steps;
  uint32_t scale;
};

template <Type kType>
  requires(is_plain_float(kType))
struct Unit<kType> {
  static constexpr int kPieces = 1, kBytes = kType == Type::F32 ? 4 : 2;
  using Body = Packet<uint32_t, 4 * kBytes>;

  static LFM_HOST_DEVICE int piece(int unit, int /*j*/) { return unit; }

  LFM_HOST_DEVICE void load(const Row& row, int unit) {
    const uint8_t* from = row.bodies + 16 * kBytes * unit;
    if (row.length % 16 == 0) {
      body = Body::at(from);
      return;
    }
    const auto half = [&](int at) -> uint32_t { return 16 * unit + at / kBytes < row.length ? u16_at(from + at) : 0; };
    LFM_UNROLL
    for (int i = 0; i < 4 * kBytes; ++i) body[i] = half(4 * i) | half(4 * i + 2) << 16;
  }

  LFM_HOST_DEVICE float value(int i) const {
    if constexpr (kType == Type::F32) return from_bits(body[i]);
    if constexpr (kType == Type::F16) return from_half(body[i / 2] >> i % 2 * 16 & 0xFFFF);
    if constexpr (kType == Type::BF16) return from_bits(i % 2 == 0 ? body[i / 2] << 16 : body[i / 2] & 0xFFFF0000);
  }

  Body body;
};

template <Type kType>
LFM_HOST_DEVICE int units_in(int length) {
  return (length + 16 * Unit<kType>::kPieces - 1) / (16 * Unit<kType>::kPieces);
}

/// Piece j of a unit that was loaded from place `unit` of its row.
template <Type kType>
LFM_HOST_DEVICE Packet<float, 16> decode(const Unit<kType>& loaded, [[maybe_unused]] int unit, [[maybe_unused]] int j) {
  Packet<float, 16> out;
  if constexpr (requires { loaded.value(0); }) {
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) out[i] = loaded.value(i);
  } else {
    const Codes codes = loaded.codes(unit, j);
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) {
      // The byte goes into the mantissa of 2^23. That is quicker than converting it.
      const float shifted = from_bits(permute(codes.bytes[i / 4] ^ 0x80808080, 0x4B000000, 0x7440 + i % 4));
      out[i] = codes.scale * (shifted - (0x1p23F + 128 + Unit<kType>::kZero)) - codes.minimum;
    }
  }
  return out;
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
  return visit_among<Type::Q4_K, Type::Q6_K, Type::Q8_0, Type::BF16, Type::F32, Type::F16, Type::Q4_0, Type::Q4_1,
                     Type::Q5_0, Type::Q5_1, Type::Q2_K, Type::Q3_K, Type::Q5_K, Type::IQ4_NL, Type::IQ4_XS,
                     Type::MXFP4>(type, visit);
}

}  // namespace lfm::sixteen
