// The GPU's kernels as plain data: their arguments, and the blocks and threads that they need. All pointers are the
// device's. `kernel_bodies.h` has their code.
#pragma once

#include <cstdint>
#include <variant>

#include "lib/run/recurrence.h"
#include "lib/run/routing.h"
#include "quant/types.h"

namespace lfm::cuda {

inline constexpr int kWarp = 32;
/// A warp keeps a head in its registers.
inline constexpr int kMaxHeadSize = 256;

struct Grid {
  int64_t x, y = 1;
};

constexpr int64_t blocks_for(int64_t count, int64_t per_block) { return (count + per_block - 1) / per_block; }

/// A matrix, or the same matrix of every expert, one after another.
struct Weights {
  Type type;
  int32_t rows, columns;
  int64_t row_bytes;
  const uint8_t* data;
};

/// Rows of float32, F16 or BF16.
struct Typed {
  void* data;
  Type type;
};

/// Rows that a matrix multiplies.
struct Input {
  const float* data;
  const float* gain = nullptr;  ///< If not null, each row gets an RMS norm with this gain.
  float epsilon = 0;
};

/// How a product meets what its place already holds.
enum class Merge : uint8_t { Replace, Add, Times, TimesSilu };

struct Output {
  float* data;
  const float* bias = nullptr;
  Merge merge = Merge::Replace;
  bool squared_relu = false;
  float cap = 0;  ///< As `Settings::logit_cap`.

  /// Whether cuBLAS can write it alone.
  bool is_plain() const { return bias == nullptr && merge <= Merge::Add && !squared_relu && cap == 0; }
};

/// Multiplies a few rows by weights as stored. Each row is computed alone, so its result does not depend on the others.
struct MultiplyRows {
  static constexpr int kThreads = 128, kRowsPerWarp = 2, kRowsPerBlock = kThreads / kWarp * kRowsPerWarp;
  static constexpr int kTileColumns = 4096;
  /// Twenty floats for every sixteen put neighbouring lanes' inputs into different banks.
  static constexpr int kSharedFloats = kTileColumns / 16 * 20 + kWarp;

  Weights weights;
  Input input;
  Output output;
  int32_t count;
  const Choice* choices = nullptr;  ///< If not null, row i meets the weights of `choices[i].expert`.
  int32_t repeats = 1;              ///< Each input row serves this many consecutive rows.

  Grid grid() const { return {blocks_for(weights.rows, kRowsPerBlock), count}; }
};

/// Decodes a matrix for cuBLAS.
struct Unpack {
  static constexpr int kThreads = 128, kSharedFloats = 0;

  Weights weights;
  Typed out;

  Grid grid() const { return {blocks_for(weights.rows * blocks_for(weights.columns, 16), kThreads)}; }
};

/// Norms, gathers and narrows input rows for cuBLAS.
struct Prepare {
  static constexpr int kThreads = 128, kSharedFloats = kWarp;

  Input input;
  const int32_t* sources;  ///< The input row of each output row; null if they are the same.
  int32_t count, columns;
  Typed out;

  Grid grid() const { return {count}; }
};

/// Merges cuBLAS's products into an output.
struct Finish {
  static constexpr int kThreads = 128, kSharedFloats = 0;

  const float* products;
  Output output;
  int32_t count, width;

  Grid grid() const { return {blocks_for(int64_t{count} * width, kThreads)}; }
};

/// The position is read from memory, so that a recorded sequence of kernels serves every token.
struct Tokens {
  const int32_t* position;
  int32_t count;
};

struct Convolve {
  static constexpr int kThreads = 128, kSharedFloats = 0;

  Tokens tokens;
  const float *projected, *taps;
  float *history, *out;
  int32_t channels, tap_count, depth;
  /// A large batch would overwrite history that its first tokens need, so it does these in two launches.
  bool filters, remembers;
  /// `projected` has two gates before the input. Otherwise the result is silu(sum + bias), and `bias` may be null.
  bool is_gated;
  const float* bias;

  Grid grid() const { return {blocks_for(channels, kThreads), tokens.count}; }
};

/// A block takes a head through the batch, with the values shared among its threads.
struct Recur {
  static constexpr int kThreads = 128, kSharedFloats = 2 * kChunk;

  Tokens tokens;
  RecurrentBatch batch;

  Grid grid() const { return {batch.shape.heads}; }
};

/// An RMS norm of each run of `size` values, at the start of rows that are `stride` apart. It may work in place.
struct NormRuns {
  static constexpr int kThreads = 128, kSharedFloats = kWarp;

  Input input;
  Output output;
  int32_t count, runs, size, stride;

  Grid grid() const { return {runs, count}; }
};

/// Multiplies `runs` runs of `size` values by the sigmoid or silu of their gates.
struct ApplyGates {
  static constexpr int kThreads = 128, kSharedFloats = 0;

  float* values;
  const float* gates;
  int64_t runs;
  int32_t size, run_step, value_step;  ///< The steps lead from one gate to the next.
  bool silu;

  Grid grid() const { return {blocks_for(runs * size, kThreads)}; }
};

/// The first half of `OuterGates`, in place.
struct ApplyOuterGates {
  static constexpr int kThreads = 128, kSharedFloats = 0;

  float* values;
  const float *by_head, *within_head;
  int32_t count, heads, size;

  Grid grid() const { return {blocks_for(int64_t{heads} * size, kThreads), count}; }
};

struct Heads {
  int32_t queries, keys, size;
  int32_t window;  ///< As in `AttentionStep`.
};

/// Norms and rotates each head. Scaled queries go to `placed`, and keys and values to the cache, [position][head].
struct PlaceHeads {
  static constexpr int kThreads = kWarp, kSharedFloats = 0;

  Tokens tokens;
  Heads heads;
  const float *queries, *keys, *values, *query_norm, *key_norm, *frequencies;
  float epsilon, gain;
  int32_t pairs, query_stride;
  bool adjacent, rounded, norm_last;
  Typed placed, key_cache, value_cache;

  Grid grid() const { return {heads.queries + 2 * heads.keys, tokens.count}; }
};

/// Attention for a few tokens: a block for each head, whose warps share out the positions.
struct Attend {
  static constexpr int kThreads = 512, kSharedFloats = kThreads / kWarp * (kMaxHeadSize + 2);

  Tokens tokens;
  Heads heads;
  const float* queries;
  Typed key_cache, value_cache;
  float* out;

  Grid grid() const { return {heads.queries, tokens.count}; }
};

/// Causal softmax over scores that cuBLAS made: [head][token][stride]. Row t sees `first_visible + t` positions,
/// or the last `window` of them unless that is zero.
struct Softmax {
  static constexpr int kThreads = 128, kSharedFloats = kWarp;

  const float* scores;
  int32_t heads, count, stride, first_visible, window;
  Typed out;

  Grid grid() const { return {count, heads}; }
};

struct Route {
  static constexpr int kThreads = kWarp, kSharedFloats = 0;

  float* scores;
  const float* bias;
  Routing routing;
  int32_t count;
  Choice* choices;

  Grid grid() const { return {blocks_for(count, kThreads)}; }
};

/// Adds each token's weighted expert results up.
struct Combine {
  static constexpr int kThreads = 128, kSharedFloats = 0;

  const float* results;
  const Choice* choices;
  const int32_t* row_of_choice;  ///< Null if the results are in the choices' order.
  int32_t count, used, width;
  Output output;

  Grid grid() const { return {blocks_for(width, kThreads), count}; }
};

using Kernel = std::variant<MultiplyRows, Unpack, Prepare, Finish, Convolve, Recur, NormRuns, ApplyGates,
                            ApplyOuterGates, PlaceHeads, Attend, Softmax, Route, Combine>;

}  // namespace lfm::cuda
