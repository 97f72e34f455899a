#include <stdexcept>

#include "quant/codec.h"
#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/encode.cpp"
#include <hwy/foreach_target.h>

#include "quant/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// Puts value i of each of `kLanes` blocks into `x[i]`.
HWY_NOINLINE void spread_blocks(const float* values, size_t block, VF* x) {
  for (size_t first = 0; first < block; first += kLanes) {
    VF square[kLanes];
    unroll<kLanes>([&](auto i) LFM_LAMBDA { square[i] = hn::LoadU(df, values + i * block + first); });
    transpose(df, square);
    unroll<kLanes>([&](auto i) LFM_LAMBDA { x[first + i] = square[i]; });
  }
}

template <class Format>
HWY_NOINLINE void encode_lanes(const float* values, float reach, uint8_t* bytes) {
  VF x[Format::kBlock];
  spread_blocks(values, Format::kBlock, x);
  const BlockWriter out{bytes, Format::kBlockBytes};
  if constexpr (Format::kType == Type::Q8_0 || Format::kType == Type::Q4_0) {
    if (reach > 0) return Format::encode(x, out, reach);
  }
  Format::encode(x, out);
}

template <class Format>
void encode_blocks(const float* values, size_t count, float reach, uint8_t* bytes) {
  constexpr size_t kValues = kLanes * Format::kBlock, kBytes = kLanes * Format::kBlockBytes;
  for (; count >= kValues; count -= kValues, values += kValues, bytes += kBytes)
    encode_lanes<Format>(values, reach, bytes);
  if (count == 0) return;
  float padded[kValues] = {};
  uint8_t encoded[kBytes];
  std::memcpy(padded, values, count * sizeof(float));
  encode_lanes<Format>(padded, reach, encoded);
  std::memcpy(bytes, encoded, count / Format::kBlock * Format::kBlockBytes);
}

bool encode_with_format(Encoding encoding, const float* values, size_t count, uint8_t* bytes) {
  bool done = visit_float_format(encoding.type, [&]<class Format>(Format) HWY_ATTR {
    for_lanes(count, [&](auto d, size_t i)
                         LFM_LAMBDA { Format::store(d, hn::LoadU(d, values + i), bytes + i * Format::kValueBytes); });
  });
  visit_block_format(encoding.type, [&]<class Format>(Format) HWY_ATTR {
    if constexpr (requires(const VF* x, BlockWriter out) { Format::encode(x, out); }) {
      encode_blocks<Format>(values, count, encoding.reach, bytes);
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

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(encode_with_format);
HWY_EXPORT(largest_magnitude);

bool can_encode(Type type) { return HWY_DYNAMIC_DISPATCH(encode_with_format)({type}, nullptr, 0, nullptr); }

void encode(Encoding encoding, std::span<const float> values, std::span<std::byte> bytes) {
  if (bytes.size() != bytes_for(encoding.type, values.size()) ||
      !HWY_DYNAMIC_DISPATCH(encode_with_format)(encoding, values.data(), values.size(),
                                                reinterpret_cast<uint8_t*>(bytes.data()))) {
    throw std::invalid_argument("encode: the type has no encoder, or sizes disagree");
  }
}

float max_magnitude(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(largest_magnitude)(values.data(), values.size());
}

}  // namespace lfm
#endif
