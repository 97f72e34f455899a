#include "quant/types.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace lfm {
namespace {

constexpr TypeInfo kTypes[] = {
    {Type::F32, "F32", 1, 4, 0, true},
    {Type::F16, "F16", 1, 2, 1, true},
    {Type::BF16, "BF16", 1, 2, 30, true},
    {Type::F64, "F64", 1, 8, 28, true},
    {Type::C64, "C64", 1, 8, {}, true},
    {Type::F8_E4M3, "F8_E4M3", 1, 1, {}, true},
    {Type::F8_E5M2, "F8_E5M2", 1, 1, {}, true},
    {Type::F8_E8M0, "F8_E8M0", 1, 1, {}, true},
    {Type::F8_E4M3FNUZ, "F8_E4M3FNUZ", 1, 1, {}, true},
    {Type::F8_E5M2FNUZ, "F8_E5M2FNUZ", 1, 1, {}, true},
    {Type::F6_E2M3, "F6_E2M3", 4, 3, {}, true},
    {Type::F6_E3M2, "F6_E3M2", 4, 3, {}, true},
    {Type::F4, "F4", 2, 1, {}, true},
    {Type::Bool, "BOOL", 1, 1, {}, true},
    {Type::U8, "U8", 1, 1, {}, true},
    {Type::I8, "I8", 1, 1, 24, true},
    {Type::U16, "U16", 1, 2, {}, true},
    {Type::I16, "I16", 1, 2, 25, true},
    {Type::U32, "U32", 1, 4, {}, true},
    {Type::I32, "I32", 1, 4, 26, true},
    {Type::U64, "U64", 1, 8, {}, true},
    {Type::I64, "I64", 1, 8, 27, true},
    {Type::Q8_0, "Q8_0", 32, 34, 8, false},
    {Type::Q4_0, "Q4_0", 32, 18, 2, false},
    {Type::Q4_1, "Q4_1", 32, 20, 3, false},
    {Type::Q5_0, "Q5_0", 32, 22, 6, false},
    {Type::Q5_1, "Q5_1", 32, 24, 7, false},
    {Type::Q8_1, "Q8_1", 32, 36, 9, false},
    {Type::Q2_K, "Q2_K", 256, 84, 10, false},
    {Type::Q3_K, "Q3_K", 256, 110, 11, false},
    {Type::Q4_K, "Q4_K", 256, 144, 12, false},
    {Type::Q5_K, "Q5_K", 256, 176, 13, false},
    {Type::Q6_K, "Q6_K", 256, 210, 14, false},
    {Type::Q8_K, "Q8_K", 256, 292, 15, false},
    {Type::IQ4_NL, "IQ4_NL", 32, 18, 20, false},
    {Type::IQ4_XS, "IQ4_XS", 256, 136, 23, false},
    {Type::MXFP4, "MXFP4", 32, 17, 39, false},
    {Type::IQ1_S, "IQ1_S", 256, 50, 19, false},
    {Type::IQ1_M, "IQ1_M", 256, 56, 29, false},
    {Type::IQ2_XXS, "IQ2_XXS", 256, 66, 16, false},
    {Type::IQ2_XS, "IQ2_XS", 256, 74, 17, false},
    {Type::IQ2_S, "IQ2_S", 256, 82, 22, false},
    {Type::IQ3_XXS, "IQ3_XXS", 256, 98, 18, false},
    {Type::IQ3_S, "IQ3_S", 256, 110, 21, false},
    {Type::TQ1_0, "TQ1_0", 256, 54, 34, false},
    {Type::TQ2_0, "TQ2_0", 256, 66, 35, false},
    {Type::NVFP4, "NVFP4", 64, 36, 40, false},
    {Type::Q1_0, "Q1_0", 128, 18, 41, false},
    {Type::Q2_0, "Q2_0", 64, 18, 42, false},
    {Type::Unknown, "unknown", 1, 1, {}, false},
};

constexpr bool in_enum_order() {
  for (size_t i = 0; i < std::size(kTypes); ++i) {
    if (static_cast<size_t>(kTypes[i].type) != i) return false;
  }
  return std::size(kTypes) == static_cast<size_t>(Type::Unknown) + 1;
}
static_assert(in_enum_order());

}  // namespace

std::span<const TypeInfo> all_types() { return kTypes; }

const TypeInfo& info(Type type) { return kTypes[std::to_underlying(type)]; }

std::optional<Type> type_named(std::string_view name) {
  for (const TypeInfo& entry : kTypes) {
    if (std::ranges::equal(entry.name, name,
                           [](char upper, unsigned char any) { return upper == std::toupper(any); })) {
      return entry.type;
    }
  }
  return std::nullopt;
}

std::optional<Type> type_with_ggml_id(uint32_t id) {
  for (const TypeInfo& entry : kTypes) {
    if (entry.ggml_id == id) return entry.type;
  }
  return std::nullopt;
}

}  // namespace lfm
