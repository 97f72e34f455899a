#include "lib/run/cuda/multiplier.h"

#include <set>
#include <utility>

namespace lfm::cuda {
namespace {

using Form = MultiplyRows::Form;

Prepare preparing(const Rows& rows, int64_t columns, const float* gates = nullptr) {
  return {rows.input, gates, nullptr, rows.count, static_cast<int32_t>(columns)};
}

/// The order of a row's sums depends on its length and the parts alone, and so not on the batch.
MultiplyRows::Plan plan_for(const MultiplyRows& job, const Capacity& capacity) {
  const std::span<const Weights> parts(job.parts, job.part_count);
  const Routing& routing = job.route.routing;
  MultiplyRows::Plan plan{};
  // One block for each processor, or for a very long matrix a few.
  const int64_t longest = std::ranges::max(parts, {}, &Weights::rows).rows,
                wave = std::max(capacity.processors / (job.form == Form::RoutedGated ? routing.used : 1), 1),
                waves = blocks_for(longest, wave * MultiplyRows::kMaxBlockRows);
  plan.most_rows = blocks_for(longest, wave * waves);
  plan.blocks = blocks_for(longest, plan.most_rows);
  plan.prefetch_bytes = capacity.cache_bytes * 3 / 10 / capacity.processors / waves;
  plan.row_pieces = blocks_for(parts.front().columns, 16);
  const int64_t lanes = blocks_for(plan.row_pieces, MultiplyRows::lane_pieces(parts.front().type));
  for (int part = 0; part < job.part_count; ++part) plan.block_rows[part] = blocks_for(parts[part].rows, plan.blocks);
  plan.terms = job.form == Form::RoutedSummed ? routing.used : job.part_count;
  plan.chunks = blocks_for(lanes, kWarp);
  plan.lane_bits = lane_bits_for(lanes);
  plan.phases = std::max(MultiplyRows::kThreads / kWarp / (plan.terms * plan.chunks), 1);
  plan.pieces = plan.row_pieces * (job.form == Form::RoutedSummed ? routing.used : 1);
  plan.ranks_at = MultiplyRows::kProductsAt + plan.terms * plan.chunks * plan.most_rows;
  plan.inputs_at = blocks_for(plan.ranks_at + routing.experts, 4) * 4;
  plan.shared_floats = plan.inputs_at + (job.rounds_input ? rounded_slots(plan.pieces) * 6 : plan.pieces * 20);
  return plan;
}

}  // namespace

// BF16 has float32's range, so no activation overflows it, and it is finer than the CPU's 8 bits.
Type Multiplier::operand_type(Type weights) const {
  const bool narrows =
      is_quantized(weights) ? precision_ != Precision::Exact : weights == Type::BF16 && precision_ == Precision::Fast;
  return narrows ? Type::BF16 : Type::F32;
}

const void* Multiplier::prepare(Operand& operand, Type type) {
  Prepare& job = operand.job;
  if (std::exchange(operand.prepared, type) != type) {
    job.out = memory_.reserve(operands_, type, int64_t{job.count} * job.columns);
    gpu_.launch(job);
  }
  return job.out.data;
}

void Multiplier::multiply_with_gemm(Operand& operand, const Matrix& matrix, const Weights& weights,
                                    const Output& output) {
  const int64_t columns = weights.columns, count = operand.job.count;
  if (observer_) {
    std::vector<float> seen(count * columns);
    gpu_.download(prepare(operand, Type::F32), std::as_writable_bytes(std::span(seen)));
    observer_(matrix, seen);
  }
  const Type type = operand_type(weights.type);
  const void* right = weights.bodies;
  if (type != weights.type) {
    const Unpack job{weights, memory_.reserve(unpacked_, type, weights.rows * columns)};
    gpu_.launch(job);
    right = job.out.data;
  }
  const bool is_direct = output.is_plain();
  float* out = is_direct ? output.data : memory_.reserve<float>(products_, count * weights.rows);
  gpu_.multiply({.type = type,
                 .left = {prepare(operand, type), columns},
                 .right = {right, columns},
                 .transposes_right = true,
                 .out = out,
                 .out_row_stride = weights.rows,
                 .rows = count,
                 .columns = weights.rows,
                 .depth = columns,
                 .add = is_direct && output.merge == Merge::Add});
  if (!is_direct) gpu_.launch(Finish{out, output, operand.job.count, weights.rows});
}

void Multiplier::stream(MultiplyRows job, const Rows& rows, const std::vector<Weights>& parts) {
  job.input = rows.input;
  job.count = rows.count;
  job.part_count = static_cast<int32_t>(parts.size());
  std::ranges::copy(parts, job.parts);
  job.rounds_input = precision_ != Precision::Exact && is_quantized(parts.front().type);
  job.plan = plan_for(job, gpu_.capacity());
  gpu_.launch(job);
}

void Multiplier::stream_gated(MultiplyRows job, const Rows& rows, const Weights& gate, const Weights& up) {
  if (gate.type == up.type) return stream(job, rows, {gate, up});
  stream(job, rows, {gate});
  job.outputs[0].merge = Merge::Times;
  stream(job, rows, {up});
}

void Multiplier::multiply(const Rows& rows, const std::vector<Product>& products) {
  if (!streams(rows.count)) {
    Operand operand{preparing(rows, products.front().matrix.columns)};
    for (const auto& [matrix, output] : products) multiply_with_gemm(operand, matrix, memory_.of(matrix), output);
    return;
  }
  std::set<Type> types;
  for (const Product& product : products) types.insert(product.matrix.type);
  for (const Type type : types) {
    MultiplyRows job{Form::Apart};
    std::vector<Weights> parts;
    for (const auto& [matrix, output] : products) {
      if (matrix.type != type) continue;
      job.outputs[parts.size()] = output;
      parts.push_back(memory_.of(matrix));
    }
    stream(job, rows, parts);
  }
}

void Multiplier::convolve(const Input& input, const Matrix& projection, const Convolve& job) {
  const Weights all = memory_.of(projection);
  const int32_t channels = job.channels;
  stream({.form = Form::Convolved, .outputs = {{job.out}}, .convolve = job}, {input, 1},
         {all.slice(0, channels), all.slice(channels, channels), all.slice(2 * channels, channels)});
}

void Multiplier::feed_forward(const DenseStep& step, const Rows& rows, const Output& output, const float* scores) {
  const int64_t values = rows.count * step.up.rows;
  float *inner = memory_.reserve<float>(inner_, 2 * values), *gates = nullptr;
  if (!step.is_gated()) {
    multiply(rows, {{step.up, {.data = inner, .squared_relu = true}}});
  } else if (streams(rows.count)) {
    stream_gated({.form = Form::Gated, .outputs = {{inner}}}, rows, memory_.of(step.gate), memory_.of(step.up));
  } else {
    gates = inner + values;
    multiply(rows, {{step.gate, {gates}}, {step.up, {inner}}});
  }
  if (scores != nullptr)
    gpu_.launch(ApplyGates{inner, scores, rows.count, static_cast<int32_t>(step.up.rows), 1, 0, false});
  if (gates == nullptr) return multiply({{inner}, rows.count}, {{step.down, output}});
  Operand operand{preparing({{inner}, rows.count}, step.up.rows, gates)};
  multiply_with_gemm(operand, step.down, memory_.of(step.down), output);
}

/// The output may be the input's own place, so the routed experts must have read that by now.
void Multiplier::add_shared_expert(const RoutedStep& step, const Rows& rows, Output& output) {
  if (!step.shared) return;
  auto* scores = memory_.reserve<float>(scores_, rows.count);
  multiply(rows, {{step.shared->router, {scores}}});
  feed_forward(step.shared->expert, rows, output, scores);
  output.merge = Merge::Add;
}

/// If `operand` has `sources`, it holds a row for each token; otherwise one for each choice.
void Multiplier::multiply_by_experts(const RoutedStep& step, const ExpertRows& sorted, Matrix DenseStep::* which,
                                     Operand& operand, float* out) {
  const Weights weights = memory_.of(step, which);
  const bool gathers = which != &DenseStep::down;
  const int32_t* sources = gathers ? memory_.reserve<int32_t>(token_of_row_, 0) : nullptr;
  if (operand_type(weights.type) == Type::BF16 && MultiplyTiles::takes(weights) && !observer_) {
    std::vector<ExpertRows::Range> tiles;
    for (const auto [expert, first_row, count] : sorted.ranges) {
      for (int32_t done = 0; done < count; done += MultiplyTiles::kSide)
        tiles.push_back({expert, first_row + done, std::min(count - done, MultiplyTiles::kSide)});
    }
    gpu_.launch(MultiplyTiles{weights, static_cast<const uint16_t*>(prepare(operand, Type::BF16)), sources,
                              memory_.upload<ExpertRows::Range>(tiles_, tiles), static_cast<int32_t>(tiles.size()),
                              out});
    return;
  }
  operand.prepared = Type::Unknown;
  for (const auto [expert, first_row, count] : sorted.ranges) {
    Operand part{operand.job};
    part.job.count = count;
    if (gathers) {
      part.job.sources = sources + first_row;
    } else {
      part.job.input.data += int64_t{first_row} * weights.columns;
      part.job.gates += int64_t{first_row} * weights.columns;
    }
    multiply_with_gemm(part, step.experts[expert].*which, weights.slice(expert * weights.rows, weights.rows),
                       {out + int64_t{first_row} * weights.rows});
  }
}

void Multiplier::feed_forward(const RoutedStep& step, const Routing& routing, const Rows& rows, const Output& output) {
  const int32_t choices = rows.count * routing.used, width = step.router.columns;
  const int64_t inner_width = step.experts.front().up.rows, values = choices * inner_width;
  auto* logits = memory_.reserve<float>(scores_, int64_t{rows.count} * routing.experts);
  float* inner = memory_.reserve<float>(routed_, 2 * values + int64_t{choices} * width);
  const Route route{logits, memory_.of(step.expert_bias), routing, rows.count,
                    memory_.reserve<Choice>(choices_, choices)};
  multiply(rows, {{step.router, {logits}}});
  Output last = output;
  if (streams(rows.count)) {
    const Weights down = memory_.of(step, &DenseStep::down);
    stream_gated({.form = Form::RoutedGated, .outputs = {{inner}}, .route = route, .next = down}, rows,
                 memory_.of(step, &DenseStep::gate), memory_.of(step, &DenseStep::up));
    add_shared_expert(step, rows, last);
    return stream({.form = Form::RoutedSummed, .outputs = {last}, .route = route}, {{inner}, rows.count}, {down});
  }
  gpu_.launch(route);
  std::vector<Choice> chosen(choices);
  gpu_.download(route.choices, std::as_writable_bytes(std::span(chosen)));
  const ExpertRows sorted(chosen, routing.used);
  memory_.upload<int32_t>(token_of_row_, sorted.token_of_row);
  const int32_t* row_of_choice = memory_.upload<int32_t>(row_of_choice_, sorted.row_of_choice);
  float *gates = inner + values, *results = gates + values;
  Operand tokens{preparing(rows, width)}, gated{preparing({{inner}, choices}, inner_width, gates)};
  multiply_by_experts(step, sorted, &DenseStep::gate, tokens, gates);
  multiply_by_experts(step, sorted, &DenseStep::up, tokens, inner);
  multiply_by_experts(step, sorted, &DenseStep::down, gated, results);
  add_shared_expert(step, rows, last);
  gpu_.launch(Combine{results, route.choices, row_of_choice, rows.count, routing.used, width, last});
}

}  // namespace lfm::cuda
