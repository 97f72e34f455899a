// Interprets a program's steps on a GPU. A few tokens go through kernels that read the weights as stored, replayed as
// one graph. More go through cuBLAS, with each matrix decoded just before its use.
#include "lib/run/cuda/cuda_backend.h"

#include <map>
#include <tuple>

#include "lib/run/cuda/memory.h"

namespace lfm::cuda {
namespace {

using Buffer = Memory::Buffer;

struct Batch {
  size_t step;
  int64_t position;
  Tokens tokens;
  Input normed;
  Output result;
};

/// `count` rows that meet one matrix.
struct Rows {
  Input input;
  int32_t count;
  const int32_t* sources = nullptr;  ///< As in `Prepare`.
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Program& program, Precision precision, std::unique_ptr<Gpu> gpu)
      : Backend(program),
        settings_(program.settings),
        precision_(precision),
        gpu_(std::move(gpu)),
        memory_(*gpu_),
        frequencies_{rope_frequencies(settings_, false), rope_frequencies(settings_, true)} {
    if (settings_.head_size > kMaxHeadSize)
      throw Outage(program.where, "the CUDA backend takes heads of at most 256 values", "Use --device cpu");
  }

  int64_t batch_tokens() const override { return 2048; }

  void run_steps(size_t first, size_t end, int64_t position, std::span<float> hidden) override {
    if (first == end) return;
    const auto count = static_cast<int32_t>(std::ssize(hidden) / settings_.hidden),
               start = static_cast<int32_t>(position);
    Batch batch{first, position, {memory_.upload<int32_t>(position_, {&start, 1}), count}};
    float* state = memory_.upload<float>(hidden_, hidden);
    for (size_t step = first; step < end; ++step) {
      if (!std::holds_alternative<AttentionStep>(program().steps[step].operation)) continue;
      const size_t bytes = bytes_for(cache_type(), (position + count) * settings_.kv_heads * settings_.head_size);
      for (Buffer* cache : {&caches_[step].keys, &caches_[step].values})
        memory_.reserve<std::byte>(*cache, (bytes / kCacheStep + 1) * kCacheStep);
    }
    const auto work = [&] {
      for (batch.step = first; batch.step < end; ++batch.step) {
        const Step& step = program().steps[batch.step];
        batch.normed = {state, memory_.of(step.norm), settings_.norm_epsilon};
        const Output added{state, nullptr, Merge::Add};
        batch.result = step.post_norm.empty() ? added : Output{memory_.reserve<float>(unnormed_, hidden.size())};
        std::visit([&](const auto& operation) { run(operation, batch); }, step.operation);
        if (step.post_norm.empty()) continue;
        const auto width = static_cast<int32_t>(settings_.hidden);
        gpu_->launch(NormRuns{
            {batch.result.data, memory_.of(step.post_norm), settings_.norm_epsilon}, added, count, 1, width, width});
      }
    };
    if (streams(count)) {
      replay(recordings_[{first, end, count}], work);
    } else {
      work();
    }
    gpu_->download(state, std::as_writable_bytes(hidden));
  }

  void compute_logits(std::span<const float> hidden, std::span<float> logits) override {
    const Input input{memory_.upload<float>(hidden_, hidden), memory_.of(program().final_norm), settings_.norm_epsilon};
    auto* out = memory_.reserve<float>(first_, logits.size());
    multiply(program().head, {input, static_cast<int32_t>(std::ssize(hidden) / settings_.hidden)},
             {.data = out, .cap = settings_.logit_cap});
    gpu_->download(out, std::as_writable_bytes(logits));
  }

  void save_state() override { copy_histories(histories_, saved_histories_); }
  void restore_state() override { copy_histories(saved_histories_, histories_); }
  void observe_inputs(InputObserver observer) override { observer_ = std::move(observer); }

 private:
  static constexpr size_t kCacheStep = 1 << 20, kScoreValues = 1 << 26;

  struct Recording {
    int64_t generation = -1;
    std::function<void()> play;
  };
  struct Cache {
    Buffer keys, values;
  };

  Type cache_type() const { return precision_ == Precision::Exact ? Type::F32 : Type::F16; }
  bool streams(int32_t count) const { return count <= kStableBatch && !observer_; }

  /// A plain run comes first, because it may allocate, which a recording must not.
  void replay(Recording& recording, const std::function<void()>& work) {
    if (recording.generation != memory_.generation()) {
      work();
      recording = {memory_.generation(), nullptr};
      return;
    }
    if (!recording.play) recording.play = gpu_->record(work);
    recording.play();
  }

  void copy_histories(const std::map<size_t, Buffer>& from, std::map<size_t, Buffer>& to) {
    for (const auto& [step, buffer] : from)
      gpu_->copy(buffer.data.get(), memory_.reserve<std::byte>(to[step], buffer.bytes), buffer.bytes);
  }

  Typed reserve(Buffer& buffer, Type type, size_t values) {
    return {memory_.reserve<std::byte>(buffer, bytes_for(type, values)), type};
  }

  /// Tensor cores want 16 bits. Float weights keep float32 activations, unless `Fast` lets BF16 ones round them.
  Type gemm_type(Type weights) const {
    if (is_quantized(weights)) return cache_type();
    return weights == Type::BF16 && precision_ == Precision::Fast ? Type::BF16 : Type::F32;
  }

  void multiply(const Matrix& matrix, const Rows& rows, const Output& output) {
    if (streams(rows.count)) return gpu_->launch(MultiplyRows{memory_.of(matrix), rows.input, output, rows.count});
    multiply_with_gemm(matrix, memory_.of(matrix), rows, output);
  }

  void multiply_with_gemm(const Matrix& matrix, const Weights& weights, const Rows& rows, const Output& output) {
    const int64_t columns = weights.columns, values = rows.count * columns;
    const auto prepare = [&](Type type) {
      const Typed narrow = reserve(narrow_inputs_, type, values);
      gpu_->launch(Prepare{rows.input, rows.sources, rows.count, weights.columns, narrow});
      return narrow.data;
    };
    if (observer_) {
      std::vector<float> seen(values);
      gpu_->download(prepare(Type::F32), std::as_writable_bytes(std::span(seen)));
      observer_(matrix, seen);
    }
    const Type type = gemm_type(weights.type);
    const void* right = weights.data;
    if (type != weights.type) {
      const Typed unpacked = reserve(unpacked_, type, weights.rows * columns);
      gpu_->launch(Unpack{weights, unpacked});
      right = unpacked.data;
    }
    const bool is_direct = output.is_plain();
    float* out = is_direct ? output.data : memory_.reserve<float>(products_, int64_t{rows.count} * weights.rows);
    gpu_->multiply({type,
                    {prepare(type), columns},
                    {right, columns},
                    true,
                    out,
                    weights.rows,
                    0,
                    rows.count,
                    weights.rows,
                    columns,
                    1,
                    is_direct && output.merge == Merge::Add});
    if (!is_direct) gpu_->launch(Finish{out, output, rows.count, weights.rows});
  }

  void run(const DenseStep& step, const Batch& batch) {
    const int32_t count = batch.tokens.count;
    auto* inner = memory_.reserve<float>(first_, count * step.up.rows);
    if (step.is_gated()) multiply(step.gate, {batch.normed, count}, {inner});
    multiply(step.up, {batch.normed, count},
             {inner, nullptr, step.is_gated() ? Merge::TimesSilu : Merge::Replace, !step.is_gated()});
    multiply(step.down, {{inner}, count}, batch.result);
  }

  int32_t ring_depth() const { return static_cast<int32_t>(settings_.conv_taps - 1 + kRewindDepth); }

  /// A step's ring of inputs, with `more` values after it.
  float* history_of(const Batch& batch, int64_t channels, int64_t more = 0) {
    Buffer& history = histories_[batch.step];
    if (history.bytes == 0) memory_.upload<float>(history, Vector(ring_depth() * channels + more));
    return memory_.reserve<float>(history, 0);
  }

  void convolve(Convolve job) {
    job.tap_count = static_cast<int32_t>(settings_.conv_taps);
    job.depth = ring_depth();
    job.filters = true;
    job.remembers = job.tokens.count <= kRewindDepth;
    gpu_->launch(job);
    if (job.remembers) return;
    std::swap(job.filters, job.remembers);
    gpu_->launch(job);
  }

  void run(const ConvStep& step, const Batch& batch) {
    const int32_t count = batch.tokens.count, channels = settings_.hidden;
    auto *projected = memory_.reserve<float>(first_, count * step.in.rows),
         *mixed = memory_.reserve<float>(second_, count * step.out.rows);
    multiply(step.in, {batch.normed, count}, {projected});
    if (const std::optional<OuterGates>& outer = step.outer) {
      const int32_t heads = outer->by_head.rows, size = outer->within_head.rows;
      auto *by_head = memory_.reserve<float>(gates_, int64_t{count} * (heads + size)),
           *within_head = by_head + int64_t{count} * heads;
      multiply(outer->by_head, {batch.normed, count}, {by_head});
      multiply(outer->within_head, {batch.normed, count}, {within_head});
      gpu_->launch(ApplyOuterGates{projected, by_head, within_head, count, heads, size});
    }
    convolve({.tokens = batch.tokens,
              .projected = projected,
              .taps = memory_.of(step.taps),
              .history = history_of(batch, channels),
              .out = mixed,
              .channels = channels,
              .is_gated = !step.outer});
    if (step.outer) multiply(step.outer->result, {batch.normed, count}, {mixed, nullptr, Merge::Times});
    multiply(step.out, {{mixed, step.outer ? memory_.of(step.outer->norm) : nullptr, settings_.norm_epsilon}, count},
             batch.result);
  }

  void run(const RecurrentStep& step, const Batch& batch) {
    const Recurrence& shape = step.shape;
    const int32_t count = batch.tokens.count, channels = shape.channels(), inner = step.gate.rows;
    const int64_t tokens = count;
    auto *projected = memory_.reserve<float>(first_, tokens * (channels + inner + 2 * shape.heads)),
         *filtered = memory_.reserve<float>(second_, tokens * channels);
    float *gates = projected + tokens * channels, *steps = gates + tokens * inner,
          *rates = steps + tokens * shape.heads;
    multiply(step.in, {batch.normed, count}, {projected});
    multiply(step.gate, {batch.normed, count}, {gates});
    multiply(step.step, {batch.normed, count}, {steps});
    if (step.rate) multiply(*step.rate, {batch.normed, count}, {rates});
    float *history = history_of(batch, channels, shape.memory_floats()), *mixed = projected;
    convolve({.tokens = batch.tokens,
              .projected = projected,
              .taps = memory_.of(step.taps),
              .history = history,
              .out = filtered,
              .channels = channels,
              .bias = memory_.of(step.taps_bias)});
    const auto norm_runs = [&](float* rows, int32_t stride, const Vector& gain, float epsilon, int32_t size) {
      gpu_->launch(NormRuns{
          {rows, memory_.of(gain), epsilon}, {rows}, count, static_cast<int32_t>(gain.size()) / size, size, stride});
    };
    if (!step.key_gain.empty()) norm_runs(filtered, channels, step.key_gain, step.key_epsilon, shape.key_size);
    gpu_->launch(Recur{batch.tokens,
                       {shape, filtered, steps, rates, memory_.of(step.step_bias), memory_.of(step.decay),
                        memory_.of(step.skip), history + ring_depth() * channels, mixed}});
    if (shape.delta_rule) norm_runs(mixed, inner, step.norm, settings_.norm_epsilon, step.norm_size);
    gpu_->launch(ApplyGates{mixed, gates, count, inner, inner, 1, true});
    if (!shape.delta_rule) norm_runs(mixed, inner, step.norm, settings_.norm_epsilon, step.norm_size);
    multiply(step.out, {{mixed}, count}, batch.result);
  }

  void run(const AttentionStep& step, const Batch& batch) {
    const int32_t count = batch.tokens.count;
    const Heads heads{static_cast<int32_t>(settings_.heads), static_cast<int32_t>(settings_.kv_heads),
                      static_cast<int32_t>(settings_.head_size), static_cast<int32_t>(step.window)};
    const int64_t runs = int64_t{count} * heads.queries;
    const bool windowed = step.window > 0;
    auto* mixed =
        memory_.reserve<float>(first_, runs * (heads.size + 1) + count * (step.query.rows + 2 * step.key.rows));
    float *queries = mixed + runs * heads.size, *keys = queries + count * step.query.rows,
          *values = keys + count * step.key.rows, *gates = values + count * step.key.rows;
    if (step.head_gate) multiply(*step.head_gate, {batch.normed, count}, {gates});
    multiply(step.query, {batch.normed, count}, {queries, memory_.of(step.query_bias)});
    multiply(step.key, {batch.normed, count}, {keys, memory_.of(step.key_bias)});
    multiply(step.value, {batch.normed, count}, {values, memory_.of(step.value_bias)});
    const Cache& cache = caches_.at(batch.step);
    const PlaceHeads placed{batch.tokens,
                            heads,
                            queries,
                            keys,
                            values,
                            memory_.of(step.query_norm),
                            memory_.of(step.key_norm),
                            memory_.of(frequencies_[windowed ? 1 : 0]),
                            settings_.norm_epsilon,
                            rope_gain(settings_, windowed),
                            static_cast<int32_t>(settings_.rotary_size() / 2),
                            static_cast<int32_t>(step.query.rows / heads.queries),
                            program().pairs_adjacent,
                            settings_.rope_rounded,
                            settings_.qk_norm_last,
                            reserve(second_, streams(count) ? Type::F32 : cache_type(), runs * heads.size),
                            {cache.keys.data.get(), cache_type()},
                            {cache.values.data.get(), cache_type()}};
    gpu_->launch(placed);
    if (streams(count)) {
      gpu_->launch(Attend{batch.tokens, heads, static_cast<const float*>(placed.placed.data), placed.key_cache,
                          placed.value_cache, mixed});
    } else {
      attend_with_gemm(placed, batch.position, mixed);
    }
    if (step.head_gate) gpu_->launch(ApplyGates{mixed, gates, runs, heads.size, 1, 0, false});
    if (settings_.value_gates)
      gpu_->launch(ApplyGates{mixed, queries + heads.size, runs, heads.size, 2 * heads.size, 1, false});
    multiply(step.out, {{mixed}, count}, {batch.result.data, memory_.of(step.out_bias), batch.result.merge});
  }

  /// A tile of tokens at a time, and one query head of each KV head at a time, which cuBLAS can take as a batch.
  void attend_with_gemm(const PlaceHeads& placed, int64_t position, float* mixed) {
    const Heads& heads = placed.heads;
    const Type type = cache_type();
    const int64_t size = heads.size, group = heads.queries / heads.keys, width = heads.queries * size,
                  count = placed.tokens.count;
    const int64_t tile = std::clamp<int64_t>(kScoreValues / (heads.keys * (position + count)), 1, 1024);
    for (int64_t first = 0; first < count; first += tile) {
      const int64_t unseen = heads.window > 0 ? std::max<int64_t>(position + first + 1 - heads.window, 0) : 0;
      const int64_t rows = std::min(tile, count - first), positions = position + first + rows - unseen,
                    stride = (positions + 7) / 8 * 8;
      const auto seen = [&](const Typed& cache) {
        return static_cast<const std::byte*>(cache.data) + bytes_for(type, unseen * heads.keys * size);
      };
      auto* scores = memory_.reserve<float>(products_, heads.keys * rows * stride);
      const Typed weights = reserve(narrow_inputs_, type, heads.keys * rows * stride);
      for (int64_t at = first * width; at < first * width + group * size; at += size) {
        const void* queries = static_cast<const std::byte*>(placed.placed.data) + bytes_for(type, at);
        gpu_->multiply({type,
                        {queries, width, group * size},
                        {seen(placed.key_cache), heads.keys * size, size},
                        true,
                        scores,
                        stride,
                        rows * stride,
                        rows,
                        positions,
                        size,
                        heads.keys});
        gpu_->launch(Softmax{scores, heads.keys, static_cast<int32_t>(rows), static_cast<int32_t>(stride),
                             static_cast<int32_t>(position + first + 1 - unseen), heads.window, weights});
        gpu_->multiply({type,
                        {weights.data, stride, rows * stride},
                        {seen(placed.value_cache), heads.keys * size, size},
                        false,
                        mixed + at,
                        width,
                        group * size,
                        rows,
                        size,
                        positions,
                        heads.keys});
      }
    }
  }

  void run(const SharedExpert& shared, const Batch& batch) {
    const int32_t count = batch.tokens.count, width = shared.expert.up.rows;
    float *inner = memory_.reserve<float>(first_, int64_t{count} * (width + 1)),
          *scores = inner + int64_t{count} * width;
    multiply(shared.router, {batch.normed, count}, {scores});
    multiply(shared.expert.gate, {batch.normed, count}, {inner});
    multiply(shared.expert.up, {batch.normed, count}, {inner, nullptr, Merge::TimesSilu});
    gpu_->launch(ApplyGates{inner, scores, count, width, 1, 0, false});
    multiply(shared.expert.down, {{inner}, count}, batch.result);
  }

  void run(const RoutedStep& step, const Batch& batch) {
    const Routing routing = routing_of(settings_);
    const int32_t count = batch.tokens.count, rows = count * routing.used, width = settings_.hidden;
    auto* inner = memory_.reserve<float>(first_, std::max(rows * settings_.expert_width, count * settings_.experts));
    auto *results = memory_.reserve<float>(second_, int64_t{rows} * width), *scores = inner;
    auto* choices = memory_.reserve<Choice>(choices_, rows);
    multiply(step.router, {batch.normed, count}, {scores});
    gpu_->launch(Route{scores, memory_.of(step.expert_bias), routing, count, choices});
    const int32_t* row_of_choice = nullptr;
    if (streams(count)) {
      gpu_->launch(
          MultiplyRows{memory_.of(step, &DenseStep::gate), batch.normed, {inner}, rows, choices, routing.used});
      gpu_->launch(MultiplyRows{memory_.of(step, &DenseStep::up),
                                batch.normed,
                                {inner, nullptr, Merge::TimesSilu},
                                rows,
                                choices,
                                routing.used});
      gpu_->launch(MultiplyRows{memory_.of(step, &DenseStep::down), {inner}, {results}, rows, choices});
    } else {
      std::vector<Choice> chosen(rows);
      gpu_->download(choices, std::as_writable_bytes(std::span(chosen)));
      const ExpertRows sorted(chosen, routing.used);
      row_of_choice = memory_.upload<int32_t>(row_of_choice_, sorted.row_of_choice);
      const int32_t* sources = memory_.upload<int32_t>(token_of_row_, sorted.token_of_row);
      for (const ExpertRows::Range& range : sorted.ranges) {
        const auto by_expert = [&](Matrix DenseStep::*which, const Rows& input, const Output& output) {
          Weights weights = memory_.of(step, which);
          weights.data += range.expert * weights.row_bytes * weights.rows;
          multiply_with_gemm(step.experts[range.expert].*which, weights, input, output);
        };
        by_expert(&DenseStep::gate, {batch.normed, range.count, sources + range.first_row}, {inner});
        by_expert(&DenseStep::up, {batch.normed, range.count, sources + range.first_row},
                  {inner, nullptr, Merge::TimesSilu});
        by_expert(&DenseStep::down, {{inner}, range.count}, {results + int64_t{range.first_row} * width});
      }
    }
    if (step.shared) run(*step.shared, batch);
    const Output output{batch.result.data, nullptr, step.shared ? Merge::Add : batch.result.merge};
    gpu_->launch(Combine{results, choices, row_of_choice, count, routing.used, width, output});
  }

  const Settings& settings_;
  Precision precision_;
  std::unique_ptr<Gpu> gpu_;
  Memory memory_;
  Vector frequencies_[2];  ///< For full attention, and for windows.
  InputObserver observer_;
  Buffer position_, hidden_, first_, second_, gates_, unnormed_, narrow_inputs_, unpacked_, products_, choices_,
      row_of_choice_, token_of_row_;
  std::map<size_t, Cache> caches_;                        ///< By step.
  std::map<size_t, Buffer> histories_, saved_histories_;  ///< By step.
  std::map<std::tuple<size_t, size_t, int32_t>, Recording> recordings_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Program& program, Precision precision, std::unique_ptr<Gpu> gpu) {
  return std::make_unique<CudaBackend>(program, precision, std::move(gpu));
}

}  // namespace lfm::cuda
