#include "lib/run/cpu/matmul.h"

#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/run/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "lib/run/cpu/panel-inl.h"
#include "lib/run/cpu/stream-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

bool bfloat_form_kernel() { return has_bfloat_dot(); }

/// Calls `visit` with a null pointer to the kind of run that `packed` holds.
template <class Visit>
HWY_INLINE auto visit_run(const cpu::Packed& packed, const Visit& visit) {
  if (packed.form == cpu::Form::Float) return visit(static_cast<const FloatRun*>(nullptr));
  if (packed.form == cpu::Form::Bfloat) return visit(static_cast<const BfloatRun*>(nullptr));
  if (packed.tokens <= cpu::kStreamedTokens) return visit(static_cast<const StreamedRun*>(nullptr));
  return visit(static_cast<const Int8Run*>(nullptr));
}

size_t packed_bytes_kernel(const cpu::Packed& packed) {
  return visit_run(packed, [](const auto* run) { return sizeof *run; }) * run_count(packed.columns) * packed.tokens;
}

void pack_kernel(const float* row, int64_t token, const cpu::Packed& into) {
  visit_run(into, [&]<class Run>(const Run*) HWY_ATTR { pack_runs<Run>(row, token, into); });
}

/// Calls `stream(count)` if there are few enough tokens for a streaming kernel.
template <class Stream>
HWY_INLINE bool try_streaming(int64_t tokens, const Stream& stream) {
  unroll<cpu::kStreamedTokens>([&](auto i) LFM_LAMBDA {
    if (tokens == i + 1) stream(std::integral_constant<size_t, decltype(i)::value + 1>());
  });
  return tokens <= cpu::kStreamedTokens;
}

void multiply_kernel(const cpu::Unit& weights, const cpu::Packed& input, float* out) {
#if LFM_AVX512
  if (input.form == cpu::Form::Bfloat)
    return multiply_panels<FloatPanel<BfloatRun>, FloatFormat<Type::BF16>>(weights, input, out);
#endif
  visit_float_format(weights.type, [&]<class Format>(Format) HWY_ATTR {
    const auto stream = [&](auto count)
                            LFM_LAMBDA { stream_floats<Format, decltype(count)::value>(weights, input, out); };
    if (!try_streaming(input.tokens, stream)) multiply_panels<FloatPanel<FloatRun>, Format>(weights, input, out);
  });
  visit_block_format(weights.type, [&]<class Format>(Format) HWY_ATTR {
    const auto stream = [&](auto count)
                            LFM_LAMBDA { stream_blocks<Format, decltype(count)::value>(weights, input, out); };
    if (!try_streaming(input.tokens, stream)) multiply_panels<BlockPanel<Format>, Format>(weights, input, out);
  });
}

uint32_t read_kernel(const uint8_t* data, size_t size) {
  VU8 all = hn::Zero(du8);
  for (const uint8_t* end = data + size; data != end; data += 256) {
    prefetch_ahead<256>(data);
    unroll<256 / kVectorBytes>([&](auto i) LFM_LAMBDA { all = hn::Or(all, hn::LoadU(du8, data + i * kVectorBytes)); });
  }
  return hn::GetLane(hn::MaxOfLanes(du, hn::BitCast(du, all)));
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {

HWY_EXPORT(bfloat_form_kernel);
HWY_EXPORT(packed_bytes_kernel);
HWY_EXPORT(pack_kernel);
HWY_EXPORT(multiply_kernel);
HWY_EXPORT(read_kernel);

bool cpu::has_bfloat_form() { return HWY_DYNAMIC_DISPATCH(bfloat_form_kernel)(); }

size_t cpu::Packed::bytes() const { return HWY_DYNAMIC_DISPATCH(packed_bytes_kernel)(*this); }

void cpu::pack_row(const float* row, int64_t token, const Packed& into) {
  HWY_DYNAMIC_DISPATCH(pack_kernel)(row, token, into);
}

void cpu::multiply(const Unit& weights, const Packed& input, float* out) {
  HWY_DYNAMIC_DISPATCH(multiply_kernel)(weights, input, out);
}

uint32_t cpu::read_memory(const std::byte* data, size_t size) {
  return HWY_DYNAMIC_DISPATCH(read_kernel)(reinterpret_cast<const uint8_t*>(data), size);
}

}  // namespace lfm
#endif
