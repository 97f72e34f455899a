#include <array>
#include <limits>
#include <stdexcept>

#include "quant/codec.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/decode.cpp"
#include <hwy/foreach_target.h>

#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

template <class Format>
HWY_NOINLINE void decode_span(const uint8_t* span, float* values) {
  HWY_ALIGN uint8_t codes[kSpan];
  HWY_ALIGN float factors[Format::kFactors];
  unroll<kSpan / kVectorBytes>([&](auto i) LFM_LAMBDA {
    hn::Store(Format::template codes<i * kVectorBytes>(span), du8, codes + i * kVectorBytes);
  });
  Format::factors(span, factors);
  for (size_t i = 0; i < kSpan; i += kLanes) {
    const VI code = hn::PromoteTo(di, hn::Load(hn::Rebind<uint8_t, hn::ScalableTag<float>>(), codes + i));
    const size_t group = i / Format::kGroup;
    VF value = hn::Mul(hn::ConvertTo(df, hn::Sub(code, hn::Set(di, Format::kZero))), hn::Set(df, factors[group]));
    if constexpr (Format::kHasMinimum) value = hn::Sub(value, hn::Set(df, factors[Format::kGroups + group]));
    hn::StoreU(value, df, values + i);
  }
}

bool decode_with_format(Type type, const uint8_t* bytes, float* values, size_t count) {
  const auto floats = [&]<class Format>(Format) HWY_ATTR {
    for_lanes(count, [&](auto d, size_t i)
                         LFM_LAMBDA { hn::StoreU(Format::load(d, bytes + i * Format::kValueBytes), d, values + i); });
  };
  const auto blocks = [&]<class Format>(Format) HWY_ATTR {
    for (; count >= kSpan; count -= kSpan, bytes += Format::kSpanBytes, values += kSpan)
      decode_span<Format>(bytes, values);
    if (count == 0) return;
    uint8_t span[Format::kSpanBytes] = {};
    float decoded[kSpan];
    std::memcpy(span, bytes, count / Format::kBlock * Format::kBlockBytes);
    decode_span<Format>(span, decoded);
    std::memcpy(values, decoded, count * sizeof(float));
  };
  return visit_float_format(type, floats) || visit_block_format(type, blocks);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {
namespace {

using ByteTable = std::array<float, 256>;

/// Every value of an 8-bit float. Codes from `first_special` up are not finite.
ByteTable float8_table(int mantissa_bits, int bias, int first_special) {
  ByteTable table{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
    const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
    table[code] = std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - mantissa_bits);
    if (code >= first_special) table[code] = mantissa == 0 ? HUGE_VALF : std::numeric_limits<float>::quiet_NaN();
    table[code + 128] = -table[code];
  }
  return table;
}

const ByteTable* table_of(Type type) {
  static const ByteTable kE4M3 = float8_table(3, 7, 0x7F), kE5M2 = float8_table(2, 15, 0x7C);
  return type == Type::F8_E4M3 ? &kE4M3 : type == Type::F8_E5M2 ? &kE5M2 : nullptr;
}

}  // namespace

HWY_EXPORT(decode_with_format);

bool can_decode(Type type) {
  return HWY_DYNAMIC_DISPATCH(decode_with_format)(type, nullptr, nullptr, 0) || table_of(type) != nullptr;
}

void decode(Type type, std::span<const std::byte> bytes, std::span<float> values) {
  if (bytes.size() != bytes_for(type, values.size())) throw std::invalid_argument("decode: sizes disagree");
  const auto* from = reinterpret_cast<const uint8_t*>(bytes.data());
  if (HWY_DYNAMIC_DISPATCH(decode_with_format)(type, from, values.data(), values.size())) return;
  const ByteTable* table = table_of(type);
  if (table == nullptr) throw std::invalid_argument("decode: the type has no decoder");
  for (size_t i = 0; i < values.size(); ++i) values[i] = (*table)[from[i]];
}

}  // namespace lfm
#endif
