#include <stdexcept>

#include "quant/codec.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/encode.cpp"
#include <hwy/foreach_target.h>

#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

template <class Format>
HWY_NOINLINE void encode_lanes(const float* values, const float* importance, float reach, uint8_t* bytes) {
  VF x[kSpan + Format::kBlock];
  spread_blocks(values, Format::kBlock, x);
  const BlockWriter out{bytes, Format::kBlockBytes};
  if constexpr (Format::kType == Type::Q8_0 || Format::kType == Type::Q4_0) {
    if (Format::kType == Type::Q8_0 || reach > 0) return round_by_magnitude<Format>(x, reach > 0 ? reach : 127, out);
  }
  if (importance != nullptr) {
    spread_blocks(importance, Format::kBlock, x + kSpan);
  } else {
    for (size_t i = 0; i < Format::kBlock; ++i) x[kSpan + i] = hn::Set(df, 1);
  }
  search_block<Format>(x, out);
}

template <class Format>
void encode_blocks(const float* values, const float* importance, size_t count, float reach, uint8_t* bytes) {
  constexpr size_t kValues = kLanes * Format::kBlock, kBytes = kLanes * Format::kBlockBytes;
  for (; count >= kValues; count -= kValues, values += kValues, bytes += kBytes) {
    encode_lanes<Format>(values, importance, reach, bytes);
    if (importance != nullptr) importance += kValues;
  }
  if (count == 0) return;
  float padded[2 * kValues] = {};
  uint8_t encoded[kBytes];
  std::memcpy(padded, values, count * sizeof(float));
  if (importance != nullptr) std::memcpy(padded + kValues, importance, count * sizeof(float));
  encode_lanes<Format>(padded, importance != nullptr ? padded + kValues : nullptr, reach, encoded);
  std::memcpy(bytes, encoded, count / Format::kBlock * Format::kBlockBytes);
}

bool encode_with_format(Encoding encoding, const float* values, const float* importance, size_t count, uint8_t* bytes) {
  bool done = visit_float_format(encoding.type, [&]<class Format>(Format) HWY_ATTR {
    for_lanes(count, [&](auto d, size_t i)
                         LFM_LAMBDA { Format::store(d, hn::LoadU(d, values + i), bytes + i * Format::kValueBytes); });
  });
  visit_block_format(encoding.type, [&]<class Format>(Format) HWY_ATTR {
    if constexpr (requires { typename Format::Grid; }) {
      encode_blocks<Format>(values, importance, count, encoding.reach, bytes);
      done = true;
    }
  });
  return done;
}

// As integers, magnitudes keep their order and NaN sorts above infinity.
float largest_magnitude(const float* values, size_t count) {
  constexpr int32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000;
  VI lanes = hn::Zero(di);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    lanes = hn::Max(lanes, hn::And(hn::BitCast(di, hn::LoadU(df, values + i)), hn::Set(di, kMagnitude)));
  }
  int32_t largest = hn::GetLane(hn::MaxOfLanes(di, lanes));
  for (; i < count; ++i) largest = HWY_MAX(largest, load_scalar<int32_t>(values + i) & kMagnitude);
  largest = HWY_MIN(largest, kInfinity);
  return load_scalar<float>(&largest);
}

void add_magnitudes(const float* values, size_t count, int32_t* sums) {
  const float largest = largest_magnitude(values, count);
  if (largest < 1e-30F || largest == HUGE_VALF) return;
  const VF per_unit = hn::Set(df, 0x1p20F / largest);
  for (size_t i = 0; i + kLanes <= count; i += kLanes) {
    const VI units = hn::ConvertTo(di, hn::Mul(hn::Abs(hn::LoadU(df, values + i)), per_unit));
    hn::StoreU(hn::Add(hn::LoadU(di, sums + i), units), di, sums + i);
  }
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(encode_with_format);
HWY_EXPORT(largest_magnitude);
HWY_EXPORT(add_magnitudes);

bool can_encode(Type type) { return HWY_DYNAMIC_DISPATCH(encode_with_format)({type}, nullptr, nullptr, 0, nullptr); }

void encode(Encoding encoding, std::span<const float> values, std::span<std::byte> bytes,
            std::span<const float> importance) {
  if ((!importance.empty() && importance.size() != values.size()) ||
      bytes.size() != bytes_for(encoding.type, values.size()) ||
      !HWY_DYNAMIC_DISPATCH(encode_with_format)(encoding, values.data(),
                                                importance.empty() ? nullptr : importance.data(), values.size(),
                                                reinterpret_cast<uint8_t*>(bytes.data()))) {
    throw std::invalid_argument("encode: the type has no encoder, or sizes disagree");
  }
}

void add_relative_magnitudes(std::span<const float> values, std::span<int32_t> sums) {
  HWY_DYNAMIC_DISPATCH(add_magnitudes)(values.data(), values.size(), sums.data());
}

float max_magnitude(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(largest_magnitude)(values.data(), values.size());
}

}  // namespace lfm
#endif
