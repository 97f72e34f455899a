// The kernel that generates tokens. A block prefetches its rows of the weights while the kernel before still runs, puts
// the input in shared memory, multiplies, and then finishes one output in each of its last threads.
#pragma once

#include "lib/run/cuda/bodies/mixers.h"
#include "lib/run/cuda/bodies/routing.h"
#include "lib/run/cuda/bodies/row_walk.h"

namespace lfm::cuda {

/// One block's share of a `MultiplyRows`.
template <MultiplyRows::Form kForm, bool kRounded, class Thread>
struct RowsBlock {
  using Form = MultiplyRows::Form;
  static constexpr bool kRouted = kForm == Form::RoutedGated || kForm == Form::RoutedSummed;
  static constexpr int kWarps = MultiplyRows::kThreads / kWarp;

  const MultiplyRows& job;
  Thread& thread;
  const MultiplyRows::Plan& plan = job.plan;
  int token = kForm == Form::RoutedGated ? thread.block_y / job.route.routing.used : thread.block_y;
  StagedInput<kRounded> input{thread.shared + plan.inputs_at, plan.pieces};

  LFM_DEVICE Choice* choices() const { return reinterpret_cast<Choice*>(thread.shared + MultiplyRows::kChoicesAt); }
  LFM_DEVICE Choice choice(int term) const {
    return choices()[kForm == Form::RoutedSummed ? term : thread.block_y - token * job.route.routing.used];
  }
  /// A sum for each of the block's rows, of one chunk of one term.
  LFM_DEVICE float* products(int segment) const {
    return thread.shared + MultiplyRows::kProductsAt + segment * plan.most_rows;
  }

  LFM_DEVICE Weights share_of(const Weights& weights, int block_rows, int expert) const {
    const int first = thread.block_x * block_rows;
    return weights.slice(expert * weights.rows + first, greater(lesser(weights.rows - first, block_rows), 0));
  }

  LFM_DEVICE Weights rows_of(int term) const {
    const int part = kForm == Form::RoutedSummed ? 0 : term;
    return share_of(job.parts[part], plan.block_rows[part], kRouted ? choice(term).expert : 0);
  }

  LFM_DEVICE void prefetch(const Weights& rows, int limit) const {
    thread.prefetch(rows.bodies, lesser(rows.rows * rows.body_bytes, limit));
    thread.prefetch(rows.rests, lesser(rows.rows * rows.rest_bytes, limit / 8));
  }

  /// Each warp's first thread takes one part, and the last warp's the rest.
  LFM_DEVICE void prefetch_weights() const {
    const int warp = thread.index / kWarp;
    if (thread.index % kWarp != 0) return;
    if (warp < job.part_count) prefetch(rows_of(warp), plan.prefetch_bytes / job.part_count);
    if (kForm == Form::RoutedGated && warp == kWarps - 1)
      prefetch(share_of(job.next, (job.next.rows + plan.blocks - 1) / plan.blocks, choice(0).expert),
               plan.prefetch_bytes);
  }

  /// The small arrays too have left the cache since the last token.
  LFM_DEVICE void prefetch_vectors() const {
    const Convolve& convolve = job.convolve;
    if (job.input.gain != nullptr) thread.prefetch(job.input.gain, 4 * job.parts[0].columns);
    if (kForm == Form::RoutedGated && job.route.bias != nullptr)
      thread.prefetch(job.route.bias, 4 * job.route.routing.experts);
    if (kForm != Form::Convolved) return;
    thread.prefetch(convolve.taps, 4 * convolve.tap_count * convolve.channels);
    thread.prefetch(convolve.history, 4 * convolve.depth * convolve.channels);
  }

  /// The norm's scale is left for the products, so that nothing waits for it here.
  LFM_DEVICE void stage_input() const {
    using Piece = Packet<float, 16>;
    const int columns = job.parts[0].columns;
    const bool norms = kForm != Form::RoutedSummed && job.input.gain != nullptr;
    const float* rows = job.input.data + token * columns * (kForm == Form::RoutedSummed ? plan.terms : 1);
    float total = 0;
    for (int piece = thread.index; piece < plan.pieces; piece += MultiplyRows::kThreads) {
      const int row = kRounded || kForm != Form::RoutedSummed ? 0 : piece / plan.row_pieces,
                column = 16 * (piece - row * plan.row_pieces);
      const auto read = [&](const float* from) {
        return kRounded ? Piece::at(from + column) : Piece::up_to(from + column, columns - column);
      };
      Piece values = read(rows + row * columns), gain;
      if (norms) gain = read(job.input.gain);
      float squares = 0;
      LFM_UNROLL
      for (int i = 0; i < 16; ++i) squares += values[i] * values[i];
      LFM_UNROLL
      for (int i = 0; i < 16 && norms; ++i) values[i] *= gain[i];
      input.put(piece, values, squares);
      total += squares;
    }
    if (!norms) return;
    if (thread.index / kWarp * kWarp < plan.pieces) total = warp_reduce(thread, total);
    if (thread.index % kWarp == 0) thread.shared[MultiplyRows::kSquaresAt + thread.index / kWarp] = total;
  }

  /// For one warp.
  LFM_DEVICE void find_choices() const {
    const int lane = thread.index % kWarp, used = job.route.routing.used;
    Choice* stored = job.route.choices + token * used;
    if constexpr (kForm == Form::RoutedSummed) {
      if (lane < used) choices()[lane] = stored[lane];
    } else {
      const Choice chosen = choices()[lane] = choose_experts(job.route, token, thread.shared + plan.ranks_at, thread);
      if (thread.block_x == 0 && token * used + lane == thread.block_y) stored[lane] = chosen;
    }
  }

  LFM_DEVICE int assignments() const { return plan.terms * plan.chunks * plan.phases; }

  /// One past the last has no rows.
  LFM_DEVICE Assignment assignment(int index) const {
    const int segment = quotient(index, plan.phases), term = lesser(quotient(segment, plan.chunks), plan.terms - 1),
              teams = kWarp >> plan.lane_bits;
    return {rows_of(term),
            index < assignments() ? (index - segment * plan.phases) * teams : MultiplyRows::kMaxBlockRows,
            plan.phases * teams,
            plan.lane_bits,
            segment - term * plan.chunks,
            kForm == Form::RoutedSummed ? term * plan.row_pieces : 0,
            products(segment)};
  }

  LFM_DEVICE int own_place() const { return MultiplyRows::kThreads - 1 - thread.index; }
  /// The row of a part that this thread finishes, or -1.
  LFM_DEVICE int own_row(int part) const {
    const int row = thread.block_x * plan.block_rows[part] + own_place();
    return own_place() < plan.block_rows[part] && row < job.parts[part].rows ? row : -1;
  }
  LFM_DEVICE int index_of(int part) const { return thread.block_y * job.parts[part].rows + own_row(part); }

  /// What the first output needs from memory, which is read early so that `finish` need not wait for it.
  struct Early {
    float value = 0, last_tap = 0;
    float* remembered = nullptr;
  };

  LFM_DEVICE Early read_early() const {
    if (own_row(0) < 0) return {};
    if (kForm != Form::Convolved) return {held_at(job.outputs[0], index_of(0))};
    const Channel filter{job.convolve, own_row(0), job.convolve.tokens.position()};
    return {filter.earlier_sum(0), filter.tap(job.convolve.tap_count - 1), &filter.remembered(0)};
  }

  LFM_DEVICE float input_scale() const {
    if (kForm == Form::RoutedSummed || job.input.gain == nullptr) return 1;
    const auto squares = Packet<float, kWarps>::at(thread.shared + MultiplyRows::kSquaresAt);
    float sum = 0;
    LFM_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) sum += squares[warp];
    return norm_scale(sum, job.parts[0].columns, job.input.epsilon);
  }

  LFM_DEVICE void finish(const Early& early, float scale) const {
    const auto sum_of = [&](int first, int count) {
      float sum = products(first)[own_place()];
      LFM_ROLLED
      for (int i = 1; i < count; ++i) sum += products(first + i)[own_place()];
      return sum;
    };
    const auto product = [&](int term) { return sum_of(term * plan.chunks, plan.chunks) * scale; };
    if (own_row(0) >= 0) {
      float& out = job.outputs[0].data[index_of(0)];
      if constexpr (kForm == Form::Convolved) {
        const float gated = *early.remembered = product(0) * product(2);
        out = fmaf(early.last_tap, gated, early.value) * product(1);
      } else if constexpr (kForm == Form::Gated || kForm == Form::RoutedGated) {
        const float weight = kRouted ? choice(0).weight : 1;
        if (job.outputs[0].merge == Merge::Times) {
          out = early.value * product(0);
        } else {
          out = silu(product(0)) * weight * (job.part_count > 1 ? product(1) : 1);
        }
      } else {
        out =
            merged(kRouted ? sum_of(0, plan.terms * plan.chunks) : product(0), job.outputs[0], own_row(0), early.value);
      }
    }
    LFM_ROLLED
    for (int part = 1; kForm == Form::Apart && part < job.part_count; ++part) {
      if (own_row(part) >= 0) merge(product(part), job.outputs[part], index_of(part), own_row(part));
    }
  }
};

template <MultiplyRows::Form kForm, Type kType, bool kRounded, class Thread>
LFM_DEVICE void run(const MultiplyRows& job, Thread& thread) {
  using Block = RowsBlock<kForm, kRounded, Thread>;
  using Walk = RowWalk<kType, kRounded>;
  const Block block{job, thread};
  const int warp = thread.index / kWarp, lane = thread.index % kWarp;
  typename Block::Early early;
  const auto take_input = [&] {
    thread.await_inputs();
    early = block.read_early();
    if constexpr (Block::kRouted) {
      if (warp == Block::kWarps - 1) block.find_choices();
    }
    block.stage_input();
    thread.sync();
  };
  if (block.own_place() == 0 && thread.block_x == 0) block.prefetch_vectors();
  if constexpr (Block::kRouted) take_input();
  int index = warp;
  Walk walk(block.assignment(index), lane);
  if constexpr (kForm != MultiplyRows::Form::RoutedSummed) block.prefetch_weights();
  if constexpr (!Block::kRouted) take_input();
  walk.multiply(block.input, thread);
  while ((index += Block::kWarps) < block.assignments())
    Walk(block.assignment(index), lane).multiply(block.input, thread);
  const bool finishes = block.own_place() < job.plan.most_rows;
  const float scale = finishes ? block.input_scale() : 0;
  thread.sync();
  if (finishes) block.finish(early, scale);
}

}  // namespace lfm::cuda
