// Facts of the GGUF layout that its reader and writer share.
#pragma once

#include <cstdint>
#include <string_view>

#include "formats/error.h"
#include "formats/gguf_metadata.h"

namespace lfm::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr uint32_t kMaxRank = 4;
inline constexpr size_t kMaxNameBytes = 63;

inline uint64_t alignment_of(const GgufMetadata& metadata) {
  const int64_t alignment = metadata.integer("general.alignment").value_or(32);
  if (alignment <= 0 || alignment > (1 << 30) || (alignment & (alignment - 1)) != 0) {
    throw Error(metadata.where(), "general.alignment is " + std::to_string(alignment) + ", not a usable power of two",
                "Convert the model again");
  }
  return alignment;
}

constexpr uint64_t align_up(uint64_t size, uint64_t alignment) { return (size + alignment - 1) & ~(alignment - 1); }

}  // namespace lfm::gguf
