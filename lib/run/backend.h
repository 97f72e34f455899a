// What a device does with a program. Hidden states are float32 rows, one for each token.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "lib/run/program.h"
#include "lib/support/thread_pool.h"

namespace lfm {

enum class Precision {
  /// As `Standard`, but BF16 weights may meet activations rounded to BF16, on a CPU with a dot product for them.
  Fast,
  /// Float weights meet float32 activations, and quantized ones 8-bit activations with a scale for every 32. Keys and
  /// values are cached as half floats.
  Standard,
  /// Float32 throughout.
  Exact,
};

/// Sees the rows that a matrix is about to multiply.
using InputObserver = std::function<void(const Matrix& matrix, std::span<const float> rows)>;

/// A convolution keeps enough of its inputs to go back this many positions.
inline constexpr int64_t kRewindDepth = 8;

/// A token's result is the same, bit for bit, in any batch of up to this many.
inline constexpr int64_t kStableBatch = 4;

class Backend {
 public:
  virtual ~Backend() = default;

  virtual void embed(std::span<const TokenId> tokens, std::span<float> hidden) = 0;

  /// Runs one step in place, over tokens that start at `position`. The step must have seen the positions before them.
  virtual void run_step(size_t step, int64_t position, std::span<float> hidden) = 0;

  /// Applies the final norm and the head.
  virtual void compute_logits(std::span<const float> hidden, std::span<float> logits) = 0;

  /// Saves and restores the state that later tokens overwrite. Keys and values are not part of it.
  virtual void save_state() = 0;
  virtual void restore_state() = 0;

  virtual void observe_inputs(InputObserver observer) = 0;
};

/// `program` and `pool` outlive the result.
std::unique_ptr<Backend> make_cpu_backend(const Program& program, Precision precision, ThreadPool& pool);

}  // namespace lfm
