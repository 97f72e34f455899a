// The one table of number formats: everything that a safetensors or GGUF file can hold.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace lfm {

// clang-format off
enum class Type : uint8_t {
  F32, F16, BF16, F64, C64,
  F8_E4M3, F8_E5M2, F8_E8M0, F8_E4M3FNUZ, F8_E5M2FNUZ, F6_E2M3, F6_E3M2, F4,
  Bool, U8, I8, U16, I16, U32, I32, U64, I64,
  Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS, MXFP4,
  IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, NVFP4, Q1_0, Q2_0,
  Unknown,  ///< Newer than this table. Its tensors are sized by their offsets.
};
// clang-format on

struct TypeInfo {
  Type type;
  std::string_view name;
  int block_values;
  int block_bytes;
  std::optional<uint32_t> ggml_id;
  bool in_safetensors;
};

std::span<const TypeInfo> all_types();
const TypeInfo& info(Type type);
inline std::string_view name_of(Type type) { return info(type).name; }

/// Ignores letter case.
std::optional<Type> type_named(std::string_view name);
std::optional<Type> type_with_ggml_id(uint32_t id);

/// `values` is a whole number of blocks.
inline uint64_t bytes_for(Type type, uint64_t values) {
  return values / info(type).block_values * info(type).block_bytes;
}
inline double bits_per_value(Type type) { return 8.0 * info(type).block_bytes / info(type).block_values; }

/// F32, F16 or BF16: the types that every container holds and every runner takes.
constexpr bool is_plain_float(Type type) { return type == Type::F32 || type == Type::F16 || type == Type::BF16; }

/// One of ggml's block formats.
constexpr bool is_quantized(Type type) { return type >= Type::Q8_0 && type != Type::Unknown; }

}  // namespace lfm
