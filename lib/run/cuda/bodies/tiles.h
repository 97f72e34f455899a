// The kernels for tensor cores. A warp holds a 16 by 8 tile of sums as four floats in each lane: columns
// 2 * (lane % 4) and the next, of row lane / 4 and of the row eight further.
#pragma once

#include "lib/run/cuda/bodies/attention.h"

namespace lfm::cuda {

/// Where a lane points `load_tiles`, in 16 by 16 values: for a left operand or a right one that is stored by depth, ...
LFM_DEVICE int by_rows(int lane, int stride) { return lane % 16 * stride + lane / 16 * 8; }
/// ... and for a right operand that is stored by column.
LFM_DEVICE int by_columns(int lane, int stride) { return (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8; }

/// Eight warps, two by four, each with 64 rows by 32 weight rows.
template <Type kType, class Thread>
LFM_DEVICE void run(const MultiplyTiles& job, Thread& thread) {
  using Unit = sixteen::Unit<kType>;
  constexpr int kSide = MultiplyTiles::kSide, kStride = MultiplyTiles::kStride, kUnits = 4 / Unit::kPieces;
  const Weights& weights = job.weights;
  const ExpertRows::Range tile = job.tiles[thread.block_y];
  const int lane = thread.index % kWarp, first_token = thread.index / 128 * 64,
            first_row = thread.index / kWarp % 4 * 32;
  auto *inputs = reinterpret_cast<uint16_t*>(thread.shared), *decoded = inputs + kSide * kStride;

  // Two threads share a row of weights and two a row of inputs.
  const int units = sixteen::units_in<kType>(weights.columns), own_row = thread.index % kSide,
            own_token = thread.index / 2;
  const sixteen::Row row =
      row_of(weights, tile.expert * weights.rows + lesser(thread.block_x * kSide + own_row, weights.rows - 1));
  const int source = tile.first_row + lesser(own_token, tile.count - 1);
  const uint16_t* input = job.inputs + int64_t{job.sources != nullptr ? job.sources[source] : source} * weights.columns;
  const auto unit_at = [&](int left, int i) { return left / (16 * Unit::kPieces) + thread.index / kSide + 2 * i; };
  Unit loaded[kUnits];
  const auto load = [&](int left) {
    LFM_UNROLL
    for (int i = 0; i < kUnits; ++i) loaded[i].load(row, lesser(unit_at(left, i), units - 1));
  };

  Packet<float, 4> sums[4][4] = {};
  load(0);
  for (int left = 0; left < weights.columns; left += kSide) {
    // Past the last column, inputs are zero and weights repeat.
    LFM_UNROLL
    for (int i = 0; i < kSide / 16; ++i) {
      const int column = 16 * i + thread.index % 2 * 8;
      thread.copy(inputs + own_token * kStride + column, input + lesser(left + column, weights.columns - 8),
                  left + column < weights.columns);
    }
    LFM_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const int unit = unit_at(left, i);
      LFM_UNROLL
      for (int j = 0; j < Unit::kPieces; ++j) {
        narrowed<Thread>(sixteen::decode(loaded[i], unit, j), Type::BF16)
            .store(decoded + own_row * kStride + 16 * Unit::piece(unit, j) - left);
      }
    }
    load(left + kSide);
    thread.await_copies();
    thread.sync();
    if (first_token < tile.count) {
      LFM_UNROLL
      for (int depth = 0; depth < kSide; depth += 16) {
        const uint16_t* at = decoded + first_row * kStride + depth + by_columns(lane, kStride);
        const Quad right[2] = {thread.template load_tiles<false>(at),
                               thread.template load_tiles<false>(at + 16 * kStride)};
        LFM_UNROLL
        for (int m = 0; m < 4; ++m) {
          const Quad rows = thread.template load_tiles<false>(inputs + (first_token + 16 * m) * kStride + depth +
                                                              by_rows(lane, kStride));
          LFM_UNROLL
          for (int n = 0; n < 4; ++n)
            thread.template multiply<Type::BF16>(rows, {{right[n / 2][n % 2 * 2], right[n / 2][n % 2 * 2 + 1]}},
                                                 sums[m][n]);
        }
      }
    }
    thread.sync();
  }
  LFM_UNROLL
  for (int m = 0; m < 8; ++m) {
    const int token = first_token + 8 * m + lane / 4;
    LFM_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int column = thread.block_x * kSide + first_row + 8 * n + lane % 4 * 2;
      const Packet<float, 2> pair{{sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]}};
      if (token < tile.count && column < weights.rows)
        pair.store(job.out + int64_t{tile.first_row + token} * weights.rows + column);
    }
  }
}

/// Sixteen queries of one head, on their way through the positions. `kSize` is the head's size, padded with zeros.
template <int kSize>
struct QueryTile {
  static constexpr int kKeys = AttendTiles::keys_at_a_time(kSize), kStride = kSize + 8;
  using Scores = Packet<float, 4>[kKeys / 8];

  Quad queries[kSize / 16];
  Packet<float, 4> sums[kSize / 8] = {};
  float largest[2] = {kNoScore, kNoScore}, total[2] = {};

  template <class Thread>
  LFM_DEVICE void score(const uint16_t* keys, Scores& scores, Thread& thread) const {
    LFM_UNROLL
    for (int depth = 0; depth < kSize / 16; ++depth) {
      LFM_UNROLL
      for (int n = 0; n < kKeys / 16; ++n) {
        const Quad right = thread.template load_tiles<false>(keys + 16 * (n * kStride + depth) +
                                                             by_columns(thread.index % kWarp, kStride));
        thread.template multiply<Type::F16>(queries[depth], {{right[0], right[1]}}, scores[2 * n]);
        thread.template multiply<Type::F16>(queries[depth], {{right[2], right[3]}}, scores[2 * n + 1]);
      }
    }
  }

  /// Turns scores into weights, and rescales what was summed under a lower largest score.
  template <class Thread>
  LFM_DEVICE void weigh(Scores& scores, Thread& thread) {
    constexpr float kLog2E = 1.44269504F;
    LFM_UNROLL
    for (int half = 0; half < 2; ++half) {
      float raised = largest[half];
      LFM_UNROLL
      for (const auto& tile : scores) raised = fmaxf(raised, fmaxf(tile[2 * half], tile[2 * half + 1]));
      raised = warp_reduce<true>(thread, raised, 1, 4);
      const float kept = Thread::exp2((largest[half] - raised) * kLog2E), offset = -raised * kLog2E;
      largest[half] = raised;
      total[half] *= kept;
      LFM_UNROLL
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
        LFM_UNROLL
        for (auto& tile : scores) total[half] += tile[i] = Thread::exp2(fmaf(tile[i], kLog2E, offset));
        LFM_UNROLL
        for (auto& tile : sums) tile[i] *= kept;
      }
    }
  }

  template <class Thread>
  LFM_DEVICE void add(const uint16_t* values, const Scores& weights, Thread& thread) {
    LFM_UNROLL
    for (int depth = 0; depth < kKeys / 16; ++depth) {
      const auto near = narrowed<Thread>(weights[2 * depth], Type::F16),
                 far = narrowed<Thread>(weights[2 * depth + 1], Type::F16);
      const Quad left{{near[0], near[1], far[0], far[1]}};
      LFM_UNROLL
      for (int n = 0; n < kSize / 16; ++n) {
        const Quad right = thread.template load_tiles<true>(values + 16 * (depth * kStride + n) +
                                                            by_rows(thread.index % kWarp, kStride));
        thread.template multiply<Type::F16>(left, {{right[0], right[1]}}, sums[2 * n]);
        thread.template multiply<Type::F16>(left, {{right[2], right[3]}}, sums[2 * n + 1]);
      }
    }
  }
};

template <int kSize, class Thread>
LFM_DEVICE void run(const AttendTiles& job, Thread& thread) {
  using Tile = QueryTile<kSize>;
  constexpr int kKeys = Tile::kKeys, kStride = Tile::kStride, kQueries = AttendTiles::kQueries;
  const Heads& heads = job.heads;
  // The last tokens see the most, so their blocks start first.
  const int count = job.tokens.count, block_token = ((count - 1) / kQueries - thread.block_y) * kQueries;
  const int lane = thread.index % kWarp, warp_token = block_token + thread.index / kWarp * 16;
  const int start = job.tokens.position(), end = start + lesser(block_token + kQueries, count), size = heads.size;
  const int key_head = thread.block_x / (heads.queries / heads.keys);
  const auto token_of = [&](int half) { return warp_token + lane / 4 + 8 * half; };
  const auto row_at = [&](int token) { return (int64_t{token} * heads.queries + thread.block_x) * size; };

  Tile tile;
  LFM_UNROLL
  for (int i = 0; i < kSize / 4; ++i) {
    const int column = i / 2 * 8 + lane % 4 * 2;
    const uint16_t* query = job.queries + row_at(lesser(token_of(i % 2), count - 1));
    tile.queries[i / 4][i % 4] = column < size ? Packet<uint32_t, 1>::at(query + column)[0] : 0;
  }

  // Keys and values have two places each, so that the next positions arrive while these are used.
  const auto keys_from = [&](int first) {
    return reinterpret_cast<uint16_t*>(thread.shared) + first / kKeys % 2 * 2 * kKeys * kStride;
  };
  const auto fetch = [&](int first) {
    LFM_UNROLL
    for (int i = 0; i < kKeys * kSize / 8; i += AttendTiles::kThreads) {
      const int row = (i + thread.index) / (kSize / 8), column = thread.index % (kSize / 8) * 8;
      const bool is_real = first + row < end && column < size;
      const int64_t at = is_real ? (int64_t{first + row} * heads.keys + key_head) * size + column : 0;
      thread.copy(keys_from(first) + row * kStride + column, job.keys + at, is_real);
      thread.copy(keys_from(first) + (kKeys + row) * kStride + column, job.values + at, is_real);
    }
  };
  const int earliest = first_seen(heads, start + block_token), position = start + warp_token;
  fetch(earliest);
  for (int first = earliest; first < end; first += kKeys) {
    thread.await_copies();
    thread.sync();
    if (first + kKeys < end) fetch(first + kKeys);
    if (warp_token >= count || first > position + 15 || first + kKeys <= first_seen(heads, position)) continue;
    typename Tile::Scores scores = {};
    tile.score(keys_from(first), scores, thread);
    if (first + kKeys - 1 > position || first < first_seen(heads, position + 15)) {
      LFM_UNROLL
      for (int i = 0; i < kKeys / 2; ++i) {
        const int key = first + i / 4 * 8 + lane % 4 * 2 + i % 2, own = start + token_of(i % 4 / 2);
        if (key > own || key < first_seen(heads, own)) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    tile.weigh(scores, thread);
    tile.add(keys_from(first) + kKeys * kStride, scores, thread);
  }

  LFM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float scale = 1 / warp_reduce(thread, tile.total[half], 1, 4);
    LFM_UNROLL
    for (int n = 0; n < kSize / 8; ++n) {
      const Packet<float, 2> pair{{tile.sums[n][2 * half] * scale, tile.sums[n][2 * half + 1] * scale}};
      if (token_of(half) < count && 8 * n < size) pair.store(job.out + row_at(token_of(half)) + 8 * n + lane % 4 * 2);
    }
  }
}

}  // namespace lfm::cuda
