// The GPU's kernels as plain data: their arguments, and the blocks and threads that they need. All pointers are the
// device's. `bodies/` has their code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <variant>

#include "lib/run/recurrence.h"
#include "lib/run/routing.h"
#include "quant/sixteen.h"

namespace lfm::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMaxHeadSize = 256;

struct Grid {
  int64_t x, y = 1;
  int64_t shared_floats = 0;  ///< For each block.
};

constexpr int64_t blocks_for(int64_t count, int64_t per_block) { return (count + per_block - 1) / per_block; }

/// The exponent of the least power of two that reaches `count`, within a warp.
LFM_HOST_DEVICE int lane_bits_for(int count) {
  return count > 16 ? 5 : count > 8 ? 4 : count > 4 ? 3 : count > 2 ? 2 : count - 1;
}

/// A matrix, or the same matrix of every expert, one after another. Its blocks are split as quant/sixteen.h describes.
struct Weights {
  Type type;
  int32_t rows, columns;
  int32_t body_bytes, rest_bytes;  ///< Of a row.
  const uint8_t *bodies, *rests;

  /// `count` rows from `first` on, which may lie in a later expert.
  LFM_HOST_DEVICE Weights slice(int32_t first, int32_t count) const {
    return {type,
            count,
            columns,
            body_bytes,
            rest_bytes,
            bodies + int64_t{first} * body_bytes,
            rests + int64_t{first} * rest_bytes};
  }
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
enum class Merge : uint8_t { Replace, Add, Times };

struct Output {
  float* data;
  const float* bias = nullptr;
  Merge merge = Merge::Replace;
  bool squared_relu = false;
  float cap = 0;  ///< As `Settings::logit_cap`.

  /// Whether cuBLAS can write it alone.
  bool is_plain() const { return bias == nullptr && merge <= Merge::Add && !squared_relu && cap == 0; }
};

/// The position is read from memory, so that a recorded sequence of kernels serves every token.
struct Tokens {
  const int32_t* base;
  int32_t count;
  int32_t skipped = 0;  ///< Tokens between that position and the first of these.

  LFM_HOST_DEVICE int32_t position() const { return *base + skipped; }
};

struct Convolve {
  static constexpr int kThreads = 256;

  Tokens tokens;
  const float *projected, *taps;
  float *history, *out;
  int32_t channels, tap_count, depth;
  /// A large batch would overwrite history that its first tokens need, so it does these in two launches.
  bool filters, remembers;
  /// `projected` has two gates before the input. Otherwise the result is silu(sum + bias), and `bias` may be null.
  bool is_gated;
  const float* bias;

  Grid grid() const { return {blocks_for(channels, kThreads), filters ? tokens.count : std::min(tokens.count, depth)}; }
};

/// A warp chooses a token's experts, at most `kWarp` of them.
struct Route {
  static constexpr int kThreads = kWarp;

  const float *logits, *bias;
  Routing routing;
  int32_t count;
  Choice* choices;

  Grid grid() const { return {count, 1, routing.experts}; }
};

/// Multiplies a few rows by weights as stored. Each row is computed alone, so its result does not depend on the others.
/// A launch costs as much as megabytes of weights, so one takes up to four matrices and what follows them.
struct MultiplyRows {
  /// Two blocks fit on a processor, so that the next kernel can fetch its weights while this one works.
  static constexpr int kThreads = 384, kResident = 2;
  static constexpr int kMaxParts = 4, kMaxBlockRows = 256;

  enum class Form : uint8_t {
    Apart,         ///< Each part goes to its own output.
    Gated,         ///< silu(first part) * second part. Or a part at a time, the second with `Merge::Times`.
    Convolved,     ///< The three parts are what `convolve` takes as projected. For a single token.
    RoutedGated,   ///< Does `route`, and then as `Gated` for each choice, times its weight.
    RoutedSummed,  ///< An input row for each choice meets its expert, and the products are added up.
  };

  Form form;
  Input input;
  int32_t count;
  bool rounds_input;  ///< To 8 bits, with a scale for every 16. Only quantized weights can meet that.
  int32_t part_count;
  Weights parts[kMaxParts];  ///< Of one type.
  Output outputs[kMaxParts];
  Convolve convolve;
  Route route;
  Weights next;  ///< For `RoutedGated`: the experts' last matrix, which nothing earlier knows enough to fetch.

  /// How the work is shared out. A term is a part, or for `RoutedSummed` a choice. Each block takes some rows of every
  /// term. A team of lanes holds one chunk of the input, and `phases` warps take turns with a term's rows for it.
  struct Plan {
    int32_t blocks, block_rows[kMaxParts], most_rows;
    int32_t terms, chunks, phases, lane_bits;
    int32_t prefetch_bytes;  ///< For each block, so that the cache holds those of all.
    int32_t row_pieces, pieces;
    int32_t ranks_at, inputs_at, shared_floats;
  } plan;

  /// Places in shared memory, in floats. The plan has the others.
  static constexpr int kSquaresAt = 0, kChoicesAt = kWarp, kProductsAt = 3 * kWarp;
  /// Pieces of sixteen values that a lane takes from a row.
  static LFM_HOST_DEVICE constexpr int lane_pieces(Type type) { return type == Type::F32 ? 2 : 4; }

  Grid grid() const {
    return {plan.blocks, form == Form::RoutedGated ? count * route.routing.used : count, plan.shared_floats};
  }
};

/// A rounded input has a gap after every eight pieces in shared memory.
LFM_HOST_DEVICE int rounded_slots(int pieces) { return (pieces / 8 + 1) * 9; }

/// Multiplies rows in BF16 by their experts' weights, on tensor cores, decoding the weights on the way.
struct MultiplyTiles {
  static constexpr int kThreads = 256, kResident = 2;
  /// A block's rows, weight rows and columns at a time. The padding spreads rows over the banks of shared memory.
  static constexpr int kSide = 128, kStride = kSide + 8;

  Weights weights;
  const uint16_t* inputs;
  const int32_t* sources;          ///< As in `Prepare`.
  const ExpertRows::Range* tiles;  ///< Of at most `kSide` rows each.
  int32_t tile_count;
  float* out;

  static bool takes(const Weights& matrix) { return matrix.columns % 32 == 0 && matrix.rows % 2 == 0; }
  Grid grid() const { return {blocks_for(weights.rows, kSide), tile_count, kSide * kStride}; }
};

/// Parts blocks, as a file stores them, into bodies and rests.
struct SplitBlocks {
  static constexpr int kThreads = 256;

  const uint8_t* blocks;
  int32_t bytes, body_at, body_bytes, rest_bytes;
  uint8_t *bodies, *rests;

  Grid grid() const { return {blocks_for(bytes, kThreads)}; }
};

/// Copies a batch and its position from the host's memory. Being a kernel, it can start a recording.
struct Fetch {
  static constexpr int kThreads = 256;

  const float* rows;
  const int32_t* position;
  int64_t values;
  float* rows_out;
  int32_t* position_out;

  Grid grid() const { return {blocks_for(values, kThreads)}; }
};

/// Decodes a matrix for cuBLAS.
struct Unpack {
  static constexpr int kThreads = 128;

  Weights weights;
  Typed out;

  Grid grid() const {
    int64_t units = 0;
    sixteen::visit_type(weights.type,
                        [&](auto tag) { units = sixteen::units_in<decltype(tag)::kType>(weights.columns); });
    return {blocks_for(weights.rows * units, kThreads)};
  }
};

/// Norms, gathers and narrows input rows for the tensor cores.
struct Prepare {
  static constexpr int kThreads = 256;

  Input input;
  const float* gates;      ///< If not null, each value is multiplied by silu of its gate.
  const int32_t* sources;  ///< The input row of each output row; null if they are the same.
  int32_t count, columns;
  Typed out;

  Grid grid() const { return {count, 1, kWarp}; }
};

/// Merges cuBLAS's products into an output.
struct Finish {
  static constexpr int kThreads = 128;

  const float* products;
  Output output;
  int32_t count, width;

  Grid grid() const { return {blocks_for(int64_t{count} * width, kThreads)}; }
};

/// A block takes a head through the batch, with the values shared among its threads.
struct Recur {
  static constexpr int kThreads = 128;

  Tokens tokens;
  RecurrentBatch batch;

  Grid grid() const { return {batch.shape.heads, 1, 2 * kChunk}; }
};

/// An RMS norm of each run of `size` values, at the start of rows that are `stride` apart. It may work in place.
struct NormRuns {
  static constexpr int kThreads = 128;

  Input input;
  Output output;
  int32_t count, runs, size, stride;

  Grid grid() const { return {runs, count, kWarp}; }
};

/// Multiplies `runs` runs of `size` values by the sigmoid or silu of their gates.
struct ApplyGates {
  static constexpr int kThreads = 128;

  float* values;
  const float* gates;
  int64_t runs;
  int32_t size, run_step, value_step;  ///< The steps lead from one gate to the next.
  bool silu;

  Grid grid() const { return {blocks_for(runs * size, kThreads)}; }
};

/// The first half of `OuterGates`, in place.
struct ApplyOuterGates {
  static constexpr int kThreads = 128;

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
  static constexpr int kThreads = 4 * kWarp;

  Tokens tokens;
  Heads heads;
  const float *queries, *keys, *values, *query_norm, *key_norm, *frequencies;
  float epsilon, gain;
  int32_t pairs, query_stride;
  bool adjacent, rounded, norm_last;
  Typed placed, key_cache, value_cache;

  Grid grid() const { return {blocks_for(heads.queries + 2 * heads.keys, kThreads / kWarp), tokens.count}; }
};

/// A long context is cut into spans, so that more blocks than heads can read it.
inline constexpr int32_t kMaxSpans = 16;
LFM_HOST_DEVICE int32_t spans_for(int32_t positions) {
  return positions > kMaxSpans * 256 ? kMaxSpans : (positions + 255) / 256;
}

/// Attention for a few tokens: a block for each span of each head.
struct Attend {
  static constexpr int kThreads = 256, kResident = 2;

  Tokens tokens;
  Heads heads;
  const float* queries;
  Typed key_cache, value_cache;
  float* out;
  /// As many as any of the tokens has. If that is several, `JoinSpans` makes `out` from `partial`.
  int32_t spans;
  float* partial;

  /// A partial result is the weighted sum of values, the largest score and the sum of weights.
  LFM_HOST_DEVICE int32_t partial_floats() const { return heads.size + 2; }
  Grid grid() const { return {heads.queries * spans, tokens.count, kThreads / kWarp * partial_floats()}; }
};

struct JoinSpans {
  static constexpr int kThreads = kMaxHeadSize;

  Attend attend;

  Grid grid() const { return {attend.heads.queries, attend.tokens.count}; }
};

/// Attention for many tokens in F16, on tensor cores. The scores never leave the registers.
struct AttendTiles {
  static constexpr int kThreads = 256, kQueries = kThreads / kWarp * 16;

  Tokens tokens;
  Heads heads;
  const uint16_t *queries, *keys, *values;
  float* out;

  static bool takes(const Heads& shape) { return shape.size % 8 == 0; }
  static LFM_HOST_DEVICE constexpr int keys_at_a_time(int padded) { return padded > 128 ? 32 : 64; }
  int padded_size() const { return heads.size <= 64 ? 64 : heads.size <= 128 ? 128 : 256; }
  Grid grid() const {
    return {heads.queries, blocks_for(tokens.count, kQueries), 2 * keys_at_a_time(padded_size()) * (padded_size() + 8)};
  }
};

/// Causal softmax over scores that cuBLAS made: [head][token][stride]. Row t sees `first_visible + t` positions,
/// or the last `window` of them unless that is zero.
struct Softmax {
  static constexpr int kThreads = 128;

  const float* scores;
  int32_t heads, count, stride, first_visible, window;
  Typed out;

  Grid grid() const { return {count, heads, kWarp}; }
};

/// Adds each token's weighted expert results up.
struct Combine {
  static constexpr int kThreads = 256;

  const float* results;
  const Choice* choices;
  const int32_t* row_of_choice;
  int32_t count, used, width;
  Output output;

  Grid grid() const { return {blocks_for(width, kThreads), count}; }
};

using Kernel =
    std::variant<MultiplyRows, MultiplyTiles, SplitBlocks, Fetch, Unpack, Prepare, Finish, Convolve, Recur, NormRuns,
                 ApplyGates, ApplyOuterGates, PlaceHeads, Attend, JoinSpans, AttendTiles, Softmax, Route, Combine>;

}  // namespace lfm::cuda
