// The matrix kernels. Each call is one thread's work on a few rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "quant/types.h"

namespace lfm::cpu {

/// Results come in blocks of this many rows of a matrix. A streaming kernel takes no more than one block.
inline constexpr int64_t kUnitRows = 32;
/// They read rows in runs of this many values, past the row's end if need be.
inline constexpr int64_t kRunValues = 256;

/// Up to this many tokens, each gets the same arithmetic as it would alone. `Form::Bfloat` is only for more.
inline constexpr int64_t kStreamedTokens = 4;

/// What activations are turned into before they meet a type of weights.
enum class Form : uint8_t { Float, Bfloat, Int8 };

/// Whether `Form::Bfloat` can be used on this CPU.
bool has_bfloat_form();

/// A batch of activation rows in the layout of the kernels.
struct Packed {
  Form form;
  int64_t tokens, columns;
  std::byte* data;  ///< Aligned to 64 bytes.

  size_t bytes() const;
};

void pack_row(const float* row, int64_t token, const Packed& into);

struct Unit {
  Type type;
  /// `rows` rows, followed by enough readable and finite weights to fill their last run.
  const std::byte* data;
  int64_t rows, row_bytes;
  /// The weights that this thread takes next, to be fetched meanwhile.
  const std::byte* next;
};

/// Fills consecutive blocks of `out`, each [token][kUnitRows], with weights[row] · input[token].
/// `out` is aligned to 64 bytes.
void multiply(const Unit& weights, const Packed& input, float* out);

/// Reads `size` bytes, a multiple of 4096, as fast as one thread can. The result keeps the reads from being dropped.
uint32_t read_memory(const std::byte* data, size_t size);

}  // namespace lfm::cpu
