// What a device does with a program. Hidden states are float32 rows, one for each token.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "lib/run/device.h"
#include "lib/run/program.h"
#include "lib/support/thread_pool.h"

namespace lfm {

enum class Precision {
  /// As `Standard`, but BF16 weights may meet activations rounded to BF16, on a CPU with a dot product for them.
  Fast,
  /// Float weights meet float32 activations, and quantized ones 8-bit activations with a scale for every 32 (on a GPU
  /// for every 16, or BF16 in a larger batch). Keys and values are cached as half floats.
  Standard,
  /// Float32 throughout.
  Exact,
};

/// Sees the rows that a matrix is about to multiply.
using InputObserver = std::function<void(const Matrix& matrix, std::span<const float> rows)>;

/// A convolution, a window or a recurrence keeps enough to go back this many positions.
inline constexpr int64_t kRewindDepth = 8;
static_assert(kRewindDepth <= kChunk);

/// A token's result is the same, bit for bit, in any batch of up to this many.
inline constexpr int64_t kStableBatch = 4;

class Backend {
 public:
  explicit Backend(const Program& program) : program_(program) {}
  virtual ~Backend() = default;

  const Program& program() const { return program_; }

  /// How many tokens of a long prompt to run at a time.
  virtual int64_t batch_tokens() const = 0;

  void embed(std::span<const TokenId> tokens, std::span<float> hidden) const;

  /// Runs steps in place, over tokens that start at `position`. Each step must have seen the positions before them.
  virtual void run_steps(size_t first, size_t end, int64_t position, std::span<float> hidden) = 0;

  /// Applies the final norm and the head.
  virtual void compute_logits(std::span<const float> hidden, std::span<float> logits) = 0;

  /// Room for the embeddings of the tokens that `predict` runs next.
  virtual std::span<float> inputs(int64_t tokens);
  /// Runs the whole model over those, and returns the logits after each of the last `wanted`, which may be none. They
  /// are valid until the next call. This spares a GPU the round trips of `run_steps` and `compute_logits`.
  virtual std::span<const float> predict(int64_t position, std::span<float> hidden, int64_t wanted);

  /// Saves and restores the state that later tokens overwrite. Keys and values are kept, not copied.
  virtual void save_state() = 0;
  virtual void restore_state() = 0;

  virtual void observe_inputs(InputObserver observer) = 0;

 protected:
  /// From step `from` on, the first `skipped` tokens have no bearing on anything later.
  struct Shortcut {
    size_t from;
    int64_t skipped;
  };
  Shortcut shortcut(int64_t tokens, int64_t wanted) const;

 private:
  const Program& program_;
  std::vector<float> inputs_, logits_;
};

/// Where to run. A pool by itself means the CPU.
struct Compute {
  Compute(ThreadPool& threads, Device chosen = Device::Cpu) : pool(threads), device(chosen) {}

  ThreadPool& pool;
  Device device;
};

/// `program` and the pool outlive the result.
std::unique_ptr<Backend> make_backend(const Program& program, Precision precision, Compute compute);
std::unique_ptr<Backend> make_cpu_backend(const Program& program, Precision precision, ThreadPool& pool);

}  // namespace lfm
