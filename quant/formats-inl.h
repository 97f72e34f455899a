// The list of formats that kernels are built for. A type added here is decoded, encoded and multiplied.
#if defined(LFM_QUANT_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LFM_QUANT_FORMATS_INL_H
#undef LFM_QUANT_FORMATS_INL_H
#else
#define LFM_QUANT_FORMATS_INL_H
#endif

#include "quant/k_quants-inl.h"
#include "quant/small_blocks-inl.h"
#include "quant/table_quants-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {

/// F32, F16 or BF16.
template <Type kId>
struct FloatFormat {
  static constexpr Type kType = kId;
  static constexpr size_t kValueBytes = kId == Type::F32 ? 4 : 2, kSpanBytes = kSpan * kValueBytes;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const uint8_t* from) {
    if constexpr (kId == Type::F32) {
      return hn::LoadU(d, reinterpret_cast<const float*>(from));
    } else {
      const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), reinterpret_cast<const uint16_t*>(from));
      if constexpr (kId == Type::F16) return widen_half(d, bits);
      return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
    }
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, uint8_t* to) {
    if constexpr (kId == Type::F32) hn::StoreU(values, d, reinterpret_cast<float*>(to));
    if constexpr (kId == Type::F16) store_16_bits(d, half_bits(d, values), to);
    if constexpr (kId == Type::BF16) store_16_bits(d, bfloat_bits(d, values), to);
  }
};

template <class... Formats, class Visit>
HWY_INLINE bool visit_among(Type type, const Visit& visit) {
  return ((Formats::kType == type && (visit(Formats()), true)) || ...);
}

/// Calls `visit(Format())` for the format of `type`. False if there is none.
template <class Visit>
HWY_INLINE bool visit_float_format(Type type, const Visit& visit) {
  return visit_among<FloatFormat<Type::F32>, FloatFormat<Type::F16>, FloatFormat<Type::BF16>>(type, visit);
}

template <class Visit>
HWY_INLINE bool visit_block_format(Type type, const Visit& visit) {
  return visit_among<Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4>(type, visit);
}

}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
