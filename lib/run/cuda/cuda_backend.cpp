// Interprets a program's steps on a GPU. For a few tokens, all from their embeddings to their logits is one recording.
#include "lib/run/cuda/cuda_backend.h"

#include <map>
#include <tuple>

#include "lib/run/cuda/multiplier.h"

namespace lfm::cuda {
namespace {

using Buffer = Memory::Buffer;

struct Batch {
  size_t step;
  int64_t position;
  Tokens tokens;
  float* state;
  Rows normed;
  Output result;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Program& program, Precision precision, std::unique_ptr<Gpu> gpu)
      : Backend(program),
        settings_(program.settings),
        precision_(precision),
        gpu_(std::move(gpu)),
        memory_(*gpu_),
        multiplier_(*gpu_, memory_, precision),
        frequencies_{rope_frequencies(settings_, false), rope_frequencies(settings_, true)} {
    if (settings_.head_size > kMaxHeadSize || settings_.experts_used > kWarp) {
      throw Outage(program.where, "the CUDA backend takes heads of at most 256 values, and 32 experts for a token",
                   "Use --device cpu");
    }
  }

  int64_t batch_tokens() const override { return 4096; }

  void run_steps(size_t first, size_t end, int64_t position, std::span<float> hidden) override {
    if (first == end) return;
    const auto start = static_cast<int32_t>(position);
    Batch batch{first,
                position,
                {memory_.upload<int32_t>(position_, {&start, 1}), rows_in(hidden)},
                memory_.upload<float>(hidden_, hidden)};
    reserve_caches(first, end, position + batch.tokens.count);
    run_until(end, batch);
    gpu_->download(batch.state, std::as_writable_bytes(hidden));
  }

  void compute_logits(std::span<const float> hidden, std::span<float> logits) override {
    auto* out = memory_.reserve<float>(first_, logits.size());
    apply_head(memory_.upload<float>(hidden_, hidden), rows_in(hidden), out);
    gpu_->download(out, std::as_writable_bytes(logits));
  }

  std::span<float> inputs(int64_t tokens) override {
    const size_t values = tokens * settings_.hidden;
    return {memory_.reserve<float>(host_inputs_, values), values};
  }

  std::span<const float> predict(int64_t position, std::span<float> hidden, int64_t wanted) override {
    const int32_t count = rows_in(hidden);
    const size_t steps = program().steps.size(), values = wanted * settings_.vocabulary;
    reserve_caches(0, steps, position + count);
    auto* logits = memory_.reserve<float>(host_logits_, values);
    auto* start = memory_.reserve<int32_t>(host_position_, 1);
    *start = static_cast<int32_t>(position);
    const Fetch fetch{hidden.data(), start, std::ssize(hidden), memory_.reserve<float>(hidden_, hidden.size()),
                      memory_.reserve<int32_t>(position_, 1)};
    const auto work = [&] {
      gpu_->launch(fetch);
      const auto [from, skipped] = shortcut(count, wanted);
      Batch batch{0, position, {fetch.position_out, count}, fetch.rows_out};
      run_until(from, batch);
      const auto left = static_cast<int32_t>(count - skipped);
      batch = {
          from, position + skipped, {fetch.position_out, left, count - left}, batch.state + skipped * settings_.hidden};
      run_until(steps, batch);
      if (wanted == 0) return;
      // cuBLAS would write to the host in scattered pieces.
      float* out = multiplier_.streams(wanted) ? logits : memory_.reserve<float>(first_, values);
      apply_head(fetch.rows_out + (count - wanted) * settings_.hidden, wanted, out);
      if (out != logits) gpu_->copy(out, logits, values * sizeof(float));
    };
    if (multiplier_.streams(count)) {
      replay(recordings_[{count, wanted, spans_for(position + count)}], work);
    } else {
      work();
    }
    gpu_->wait();
    return {logits, values};
  }

  void save_state() override { copy_histories(histories_, saved_histories_); }
  void restore_state() override { copy_histories(saved_histories_, histories_); }
  void observe_inputs(InputObserver observer) override { multiplier_.observe_inputs(std::move(observer)); }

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
  int32_t rows_in(std::span<const float> hidden) const {
    return static_cast<int32_t>(std::ssize(hidden) / settings_.hidden);
  }

  void reserve_caches(size_t first, size_t end, int64_t positions) {
    const size_t bytes = bytes_for(cache_type(), positions * settings_.kv_heads * settings_.head_size);
    for (size_t step = first; step < end; ++step) {
      if (!std::holds_alternative<AttentionStep>(program().steps[step].operation)) continue;
      for (Buffer* cache : {&caches_[step].keys, &caches_[step].values})
        memory_.reserve<std::byte>(*cache, (bytes / kCacheStep + 1) * kCacheStep);
    }
  }

  void run_until(size_t end, Batch& batch) {
    const int32_t count = batch.tokens.count, width = settings_.hidden;
    for (; batch.step < end; ++batch.step) {
      const Step& step = program().steps[batch.step];
      batch.normed = {{batch.state, memory_.of(step.norm), settings_.norm_epsilon}, count};
      const Output added{batch.state, nullptr, Merge::Add};
      batch.result = step.post_norm.empty() ? added : Output{memory_.reserve<float>(unnormed_, int64_t{count} * width)};
      std::visit([&](const auto& operation) { run(operation, batch); }, step.operation);
      if (step.post_norm.empty()) continue;
      gpu_->launch(NormRuns{
          {batch.result.data, memory_.of(step.post_norm), settings_.norm_epsilon}, added, count, 1, width, width});
    }
  }

  void apply_head(const float* state, int32_t count, float* logits) {
    multiplier_.multiply({{state, memory_.of(program().final_norm), settings_.norm_epsilon}, count},
                         {{program().head, {.data = logits, .cap = settings_.logit_cap}}});
  }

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

  void run(const DenseStep& step, const Batch& batch) { multiplier_.feed_forward(step, batch.normed, batch.result); }

  void run(const RoutedStep& step, const Batch& batch) {
    multiplier_.feed_forward(step, routing_of(settings_), batch.normed, batch.result);
  }

  int32_t ring_depth() const { return static_cast<int32_t>(settings_.conv_taps - 1 + kRewindDepth); }

  /// A step's ring of inputs, with `more` values after it.
  float* history_of(const Batch& batch, int64_t channels, int64_t more = 0) {
    Buffer& history = histories_[batch.step];
    if (history.bytes == 0) memory_.upload<float>(history, Vector(ring_depth() * channels + more));
    return memory_.reserve<float>(history, 0);
  }

  Convolve convolution(const Batch& batch, const Vector& taps, float* history, int32_t channels) {
    return {.tokens = batch.tokens,
            .projected = memory_.reserve<float>(first_, 0),
            .taps = memory_.of(taps),
            .history = history,
            .out = memory_.reserve<float>(second_, int64_t{batch.tokens.count} * channels),
            .channels = channels,
            .tap_count = static_cast<int32_t>(settings_.conv_taps),
            .depth = ring_depth(),
            .filters = true,
            .remembers = batch.tokens.count <= kRewindDepth};
  }

  void convolve(Convolve job) {
    gpu_->launch(job);
    if (job.remembers) return;
    std::swap(job.filters, job.remembers);
    gpu_->launch(job);
  }

  void run(const ConvStep& step, const Batch& batch) {
    const int32_t count = batch.tokens.count, channels = settings_.hidden;
    auto* projected = memory_.reserve<float>(first_, count * step.in.rows);
    Convolve job = convolution(batch, step.taps, history_of(batch, channels), channels);
    job.is_gated = !step.outer;
    if (const std::optional<OuterGates>& outer = step.outer) {
      const int32_t heads = outer->by_head.rows, size = outer->within_head.rows;
      auto *by_head = memory_.reserve<float>(gates_, int64_t{count} * (heads + size)),
           *within_head = by_head + int64_t{count} * heads;
      multiplier_.multiply(batch.normed,
                           {{step.in, {projected}}, {outer->by_head, {by_head}}, {outer->within_head, {within_head}}});
      gpu_->launch(ApplyOuterGates{projected, by_head, within_head, count, heads, size});
      convolve(job);
      multiplier_.multiply(batch.normed, {{outer->result, {job.out, nullptr, Merge::Times}}});
    } else if (count == 1 && multiplier_.streams(count)) {
      multiplier_.convolve(batch.normed.input, step.in, job);
    } else {
      multiplier_.multiply(batch.normed, {{step.in, {projected}}});
      convolve(job);
    }
    const Input mixed{job.out, step.outer ? memory_.of(step.outer->norm) : nullptr, settings_.norm_epsilon};
    multiplier_.multiply({mixed, count}, {{step.out, batch.result}});
  }

  void run(const RecurrentStep& step, const Batch& batch) {
    const Recurrence& shape = step.shape;
    const int32_t count = batch.tokens.count, channels = shape.channels(), inner = step.gate.rows;
    const int64_t tokens = count;
    auto* projected = memory_.reserve<float>(first_, tokens * (channels + inner + 2 * shape.heads));
    float *gates = projected + tokens * channels, *steps = gates + tokens * inner,
          *rates = steps + tokens * shape.heads;
    std::vector<Product> products{{step.in, {projected}}, {step.gate, {gates}}, {step.step, {steps}}};
    if (step.rate) products.push_back({*step.rate, {rates}});
    multiplier_.multiply(batch.normed, products);
    float *history = history_of(batch, channels, shape.memory_floats()), *mixed = projected;
    Convolve job = convolution(batch, step.taps, history, channels);
    job.bias = memory_.of(step.taps_bias);
    convolve(job);
    float* filtered = job.out;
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
    multiplier_.multiply({{mixed}, count}, {{step.out, batch.result}});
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
    std::vector<Product> products{{step.query, {queries, memory_.of(step.query_bias)}},
                                  {step.key, {keys, memory_.of(step.key_bias)}},
                                  {step.value, {values, memory_.of(step.value_bias)}}};
    if (step.head_gate) products.push_back({*step.head_gate, {gates}});
    multiplier_.multiply(batch.normed, products);
    const bool streams = multiplier_.streams(count);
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
                            memory_.reserve(second_, streams ? Type::F32 : cache_type(), runs * heads.size),
                            {cache.keys.data.get(), cache_type()},
                            {cache.values.data.get(), cache_type()}};
    gpu_->launch(placed);
    if (streams) {
      attend_in_spans(placed, batch.position, mixed);
    } else if (cache_type() == Type::F16 && AttendTiles::takes(heads)) {
      const auto halves = [](const Typed& rows) { return static_cast<const uint16_t*>(rows.data); };
      gpu_->launch(AttendTiles{batch.tokens, heads, halves(placed.placed), halves(placed.key_cache),
                               halves(placed.value_cache), mixed});
    } else {
      attend_with_gemm(placed, batch.position, mixed);
    }
    if (step.head_gate) gpu_->launch(ApplyGates{mixed, gates, runs, heads.size, 1, 0, false});
    if (settings_.value_gates)
      gpu_->launch(ApplyGates{mixed, queries + heads.size, runs, heads.size, 2 * heads.size, 1, false});
    multiplier_.multiply({{mixed}, count},
                         {{step.out, {batch.result.data, memory_.of(step.out_bias), batch.result.merge}}});
  }

  void attend_in_spans(const PlaceHeads& placed, int64_t position, float* mixed) {
    const Heads& heads = placed.heads;
    const int32_t count = placed.tokens.count, positions = position + count;
    Attend job{placed.tokens,
               heads,
               static_cast<const float*>(placed.placed.data),
               placed.key_cache,
               placed.value_cache,
               mixed,
               spans_for(heads.window > 0 ? std::min(positions, heads.window) : positions)};
    job.partial = memory_.reserve<float>(scores_, int64_t{count} * heads.queries * kMaxSpans * job.partial_floats());
    gpu_->launch(job);
    if (job.spans > 1) gpu_->launch(JoinSpans{job});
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
      auto* scores = memory_.reserve<float>(scores_, heads.keys * rows * stride);
      const Typed weights = memory_.reserve(weights_, type, heads.keys * rows * stride);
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

  const Settings& settings_;
  Precision precision_;
  std::unique_ptr<Gpu> gpu_;
  Memory memory_;
  Multiplier multiplier_;
  Vector frequencies_[2];  ///< For full attention, and for windows.
  Buffer position_, hidden_, first_, second_, gates_, unnormed_, scores_, weights_;
  Buffer host_inputs_{Place::Host}, host_position_{Place::Host}, host_logits_{Place::Host};
  std::map<size_t, Cache> caches_;                                         ///< By step.
  std::map<size_t, Buffer> histories_, saved_histories_;                   ///< By step.
  std::map<std::tuple<int64_t, int64_t, int32_t>, Recording> recordings_;  ///< By tokens, logits and spans.
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Program& program, Precision precision, std::unique_ptr<Gpu> gpu) {
  return std::make_unique<CudaBackend>(program, precision, std::move(gpu));
}

}  // namespace lfm::cuda
