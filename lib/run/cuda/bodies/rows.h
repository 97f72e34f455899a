// Kernels that work value by value along rows.
#pragma once

#include "lib/run/cuda/bodies/thread.h"

namespace lfm::cuda {

template <int kThreads, class Thread>
LFM_DEVICE InputRow open_row(Thread& thread, const Input& input, int64_t row, int columns) {
  const float* values = input.data + row * columns;
  if (input.gain == nullptr) return {values, nullptr, 1};
  float squares = 0;
  for (int i = thread.index; i < columns; i += kThreads) squares += values[i] * values[i];
  return {values, input.gain, norm_scale(block_reduce<kThreads>(thread, squares), columns, input.epsilon)};
}

template <class Thread>
LFM_DEVICE void run(const SplitBlocks& job, Thread& thread) {
  const int index = thread.block_x * SplitBlocks::kThreads + thread.index, size = job.body_bytes + job.rest_bytes;
  if (index >= job.bytes) return;
  // Counted from the body's start, the rest comes last whichever side it is on.
  const int block = index / size, place = (index + size - job.body_at) % size;
  (place < job.body_bytes ? job.bodies[block * job.body_bytes + place]
                          : job.rests[block * job.rest_bytes + place - job.body_bytes]) = job.blocks[index];
}

template <class Thread>
LFM_DEVICE void run(const Fetch& job, Thread& thread) {
  const int64_t index = int64_t{thread.block_x} * Fetch::kThreads + thread.index;
  if (index < job.values) job.rows_out[index] = job.rows[index];
  if (index == Fetch::kThreads - 1) *job.position_out = *job.position;
}

template <Type kType, class Thread>
LFM_DEVICE void run(const Unpack& job, Thread& thread) {
  using Unit = sixteen::Unit<kType>;
  const int units = sixteen::units_in<kType>(job.weights.columns);
  const int64_t index = int64_t{thread.block_x} * Unpack::kThreads + thread.index, row = index / units;
  if (row >= job.weights.rows) return;
  const int unit = static_cast<int>(index - row * units);
  Unit loaded;
  loaded.load(row_of(job.weights, row), unit);
  LFM_UNROLL
  for (int j = 0; j < Unit::kPieces; ++j)
    store_in_row<Thread>(sixteen::decode(loaded, unit, j), job.out, row, 16 * Unit::piece(unit, j),
                         job.weights.columns);
}

template <class Thread>
LFM_DEVICE void run(const Prepare& job, Thread& thread) {
  using Four = Packet<float, 4>;
  const int64_t row = thread.block_x, source = job.sources != nullptr ? job.sources[row] : row;
  const InputRow input = open_row<Prepare::kThreads>(thread, job.input, source, job.columns);
  for (int column = 4 * thread.index; column < job.columns; column += 4 * Prepare::kThreads) {
    const int left = job.columns - column;
    Four values = Four::up_to(input.values + column, left);
    if (input.gain != nullptr) {
      const Four gain = Four::up_to(input.gain + column, left);
      LFM_UNROLL
      for (int i = 0; i < 4; ++i) values[i] *= input.scale * gain[i];
    }
    if (job.gates != nullptr) {
      const Four gates = Four::up_to(job.gates + source * job.columns + column, left);
      LFM_UNROLL
      for (int i = 0; i < 4; ++i) values[i] *= silu(gates[i]);
    }
    store_in_row<Thread>(values, job.out, row, column, job.columns);
  }
}

template <class Thread>
LFM_DEVICE void run(const Finish& job, Thread& thread) {
  const int64_t index = int64_t{thread.block_x} * Finish::kThreads + thread.index;
  if (index < int64_t{job.count} * job.width)
    merge(job.products[index], job.output, index, static_cast<int>(index % job.width));
}

template <class Thread>
LFM_DEVICE void run(const NormRuns& job, Thread& thread) {
  const int64_t first = int64_t{thread.block_x} * job.size, at = int64_t{thread.block_y} * job.stride + first;
  const InputRow input = open_row<NormRuns::kThreads>(
      thread, {job.input.data + at, job.input.gain + first, job.input.epsilon}, 0, job.size);
  for (int i = thread.index; i < job.size; i += NormRuns::kThreads) merge(input[i], job.output, at + i, i);
}

template <class Thread>
LFM_DEVICE void run(const ApplyGates& job, Thread& thread) {
  const int64_t index = int64_t{thread.block_x} * ApplyGates::kThreads + thread.index;
  if (index >= job.runs * job.size) return;
  const float gate = job.gates[index / job.size * job.run_step + index % job.size * job.value_step];
  job.values[index] *= sigmoid(gate) * (job.silu ? gate : 1);
}

template <class Thread>
LFM_DEVICE void run(const ApplyOuterGates& job, Thread& thread) {
  const int64_t token = thread.block_y, channel = thread.block_x * ApplyOuterGates::kThreads + thread.index;
  if (channel >= int64_t{job.heads} * job.size) return;
  const float by_head = job.by_head[token * job.heads + channel / job.size];
  const float gate = silu(by_head) * job.within_head[token * job.size + channel % job.size];
  job.values[token * job.heads * job.size + channel] *= silu(gate);
}

}  // namespace lfm::cuda
