// Interprets a program's steps on the CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "lib/run/backend.h"
#include "lib/run/cpu/kv_cache.h"
#include "lib/run/cpu/multiplier.h"
#include "lib/run/cpu/recur.h"
#include "lib/run/cpu/rows.h"
#include "lib/run/routing.h"
#include "quant/codec.h"

namespace lfm {
namespace cpu {
namespace {

const float* or_null(const Vector& vector) { return vector.empty() ? nullptr : vector.data(); }

/// What every operation works on.
struct Batch {
  size_t step;
  int64_t position, tokens;
  Multiplier::RowSource normed;
  float* result;
  bool adds;  ///< To what `result` holds.
};

/// For each token of a batch, the cosines of all pairs and then their sines. The layers of one kind share them.
class Rotations {
 public:
  Rotations(const Settings& settings, bool windowed)
      : frequencies_(rope_frequencies(settings, windowed)),
        gain_(rope_gain(settings, windowed)),
        pairs_(std::ssize(frequencies_)),
        rounded_(settings.rope_rounded) {}

  void prepare(const Batch& batch) {
    if (position_ == batch.position && std::ssize(table_) == 2 * batch.tokens * pairs_) return;
    position_ = batch.position;
    table_.resize(2 * batch.tokens * pairs_);
    for (int64_t i = 0; i < batch.tokens * pairs_; ++i) {
      const int64_t token = i / pairs_, pair = i % pairs_;
      const float angle = static_cast<float>(batch.position + token) * frequencies_[pair];
      table_[2 * token * pairs_ + pair] = gain_ * std::cos(angle);
      table_[(2 * token + 1) * pairs_ + pair] = gain_ * std::sin(angle);
    }
    if (!rounded_) return;
    std::vector<std::byte> narrow(bytes_for(Type::BF16, std::ssize(table_)));
    encode({Type::BF16}, table_, narrow);
    decode(Type::BF16, narrow, table_);
  }

  void apply(const float* head, int64_t size, bool adjacent, int64_t token, float* out) const {
    rotate(head, adjacent, &table_[2 * token * pairs_], &table_[(2 * token + 1) * pairs_], pairs_, out);
    std::copy(head + 2 * pairs_, head + size, out + 2 * pairs_);
  }

 private:
  Vector frequencies_, table_;
  float gain_;
  int64_t pairs_, position_ = -1;
  bool rounded_;
};

void scale_by_sigmoid(float gate, int64_t count, float* values) {
  const float factor = sigmoid(gate);
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Program& program, Precision precision, ThreadPool& pool)
      : Backend(program),
        settings_(program.settings),
        pool_(pool),
        cache_type_(precision == Precision::Exact ? Type::F32 : Type::F16),
        rotations_{{settings_, false}, {settings_, true}},
        multiplier_(precision, pool),
        scratch_(pool.size()) {}

  /// Large enough to spread the cost of unpacking weights, also over experts, and small enough to bound the buffers.
  int64_t batch_tokens() const override { return 512; }

  void run_steps(size_t first, size_t end, int64_t position, std::span<float> hidden) override {
    for (size_t index = first; index < end; ++index) {
      const Step& step = program().steps[index];
      const bool adds = step.post_norm.empty();
      const int64_t width = settings_.hidden;
      const Batch batch{index,
                        position,
                        std::ssize(hidden) / width,
                        normed(hidden.data(), step.norm),
                        adds ? hidden.data() : unnormed_.reserve(hidden.size()),
                        adds};
      std::visit([&](const auto& operation) { run(operation, batch); }, step.operation);
      if (adds) continue;
      for_each_token(batch, [&](int64_t token) {
        float* row = batch.result + token * width;
        rms_norm(row, step.post_norm.data(), settings_.norm_epsilon, width, row);
        add_scaled(row, 1, width, &hidden[token * width]);
      });
    }
  }

  void compute_logits(std::span<const float> hidden, std::span<float> logits) override {
    multiply({{.matrix = &program().head,
               .first_row = 0,
               .tokens = std::ssize(hidden) / settings_.hidden,
               .out = logits.data(),
               .cap = settings_.logit_cap}},
             normed(hidden.data(), program().final_norm));
  }

  void save_state() override {
    copy_histories(histories_, saved_histories_);
    for (auto& entry : caches_) entry.second.keep();
  }
  void restore_state() override {
    copy_histories(saved_histories_, histories_);
    for (auto& entry : caches_) entry.second.return_to_kept();
  }
  void observe_inputs(InputObserver observer) override { multiplier_.observe_inputs(std::move(observer)); }

 private:
  /// What a step remembers and later overwrites.
  struct History {
    Buffer<float> values;
    int64_t count = 0;
  };

  float* history_of(const Batch& batch, int64_t count) {
    History& history = histories_[batch.step];
    if (history.count == 0) std::fill_n(history.values.reserve(count), count, 0.0F);
    history.count = count;
    return history.values.get();
  }

  void copy_histories(const std::map<size_t, History>& from, std::map<size_t, History>& to) {
    std::vector<std::pair<const History*, float*>> copies;
    for (const auto& [step, history] : from) {
      to[step].count = history.count;
      copies.emplace_back(&history, to[step].values.reserve(history.count));
    }
    pool_.for_each(std::ssize(copies), [&](int64_t i, int /*thread*/) {
      std::copy_n(copies[i].first->values.get(), copies[i].first->count, copies[i].second);
    });
  }

  Multiplier::RowSource normed(const float* hidden, const Vector& gain) const {
    return [this, hidden, &gain](int64_t row, float* scratch) {
      rms_norm(hidden + row * settings_.hidden, gain.data(), settings_.norm_epsilon, settings_.hidden, scratch);
      return scratch;
    };
  }

  void multiply(std::initializer_list<Product> products, const Multiplier::RowSource& source) {
    multiplier_.run(products, source);
  }

  template <class Body>
  void for_each_token(const Batch& batch, const Body& body) {
    constexpr int64_t kPerTask = 8;
    pool_.for_each((batch.tokens + kPerTask - 1) / kPerTask, [&](int64_t task, int /*thread*/) {
      for (int64_t token = task * kPerTask; token < std::min(batch.tokens, (task + 1) * kPerTask); ++token) body(token);
    });
  }

  /// The last product of an operation.
  void project_back(const Matrix& matrix, const float* rows, const Batch& batch, const float* bias = nullptr) {
    multiply({{&matrix, 0, batch.tokens, batch.result, bias, batch.adds}}, rows_of(rows, matrix.columns));
  }

  int64_t ring_depth() const { return settings_.conv_taps - 1 + kRewindDepth; }

  /// Calls `body(token, first_channel)` for each token in turn, with the channels shared among the threads.
  template <class Body>
  void for_each_filtered(const Batch& batch, const Matrix& in, const Vector& taps, const float* projected,
                         float* history, float* out, const Body& body) {
    const int64_t channels = std::ssize(taps) / settings_.conv_taps,
                  tasks = batch.tokens > kStableBatch ? pool_.size() : 1,
                  share = (channels + 64 * tasks - 1) / (64 * tasks) * 64;
    pool_.for_each((channels + share - 1) / share, [&](int64_t task, int /*thread*/) {
      const int64_t first = task * share;
      for (int64_t token = 0; token < batch.tokens; ++token) {
        body(ConvToken{projected + token * in.rows + first, &taps[first], history + first, settings_.conv_taps,
                       ring_depth(), batch.position + token, channels, std::min(share, channels - first),
                       out + token * channels + first},
             first);
      }
    });
  }

  void run(const DenseStep& step, const Batch& batch) {
    float* inner = first_.reserve(batch.tokens * step.up.rows);
    multiply({{.matrix = &step.up,
               .first_row = 0,
               .tokens = batch.tokens,
               .out = inner,
               .gate = step.is_gated() ? &step.gate : nullptr,
               .squared_relu = !step.is_gated()}},
             batch.normed);
    project_back(step.down, inner, batch);
  }

  void run(const ConvStep& step, const Batch& batch) {
    const int64_t channels = settings_.hidden;
    float* history = history_of(batch, ring_depth() * channels);
    if (step.outer) return run(step, *step.outer, history, batch);
    float *projected = first_.reserve(batch.tokens * step.in.rows), *mixed = second_.reserve(batch.tokens * channels);
    multiply({{&step.in, 0, batch.tokens, projected}}, batch.normed);
    for_each_filtered(batch, step.in, step.taps, projected, history, mixed,
                      [](const ConvToken& token, int64_t /*first*/) { convolve(token); });
    project_back(step.out, mixed, batch);
  }

  void run(const ConvStep& step, const OuterGates& gates, float* history, const Batch& batch) {
    const int64_t tokens = batch.tokens, channels = settings_.hidden, heads = gates.by_head.rows,
                  size = gates.within_head.rows;
    float *values = first_.reserve(tokens * (2 * channels + heads + size)), *factors = values + tokens * channels;
    float *within_head = factors + tokens * channels, *by_head = within_head + tokens * size,
          *mixed = second_.reserve(tokens * channels);
    multiply({{&gates.by_head, 0, tokens, by_head},
              {&gates.within_head, 0, tokens, within_head},
              {&step.in, 0, tokens, values},
              {&gates.result, 0, tokens, factors}},
             batch.normed);
    for_each_token(batch, [&](int64_t token) {
      apply_outer_gates(by_head + token * heads, heads, within_head + token * size, size, values + token * channels);
    });
    for_each_filtered(batch, step.in, step.taps, values, history, mixed,
                      [](const ConvToken& token, int64_t /*first*/) { filter(token, nullptr); });
    multiply({{&step.out, 0, tokens, batch.result, nullptr, batch.adds}}, [&](int64_t token, float* row) {
      multiply_values(mixed + token * channels, factors + token * channels, channels, row);
      if (!gates.norm.empty()) rms_norm(row, gates.norm.data(), settings_.norm_epsilon, channels, row);
      return row;
    });
  }

  void run(const RecurrentStep& step, const Batch& batch) {
    const Recurrence& shape = step.shape;
    const int64_t tokens = batch.tokens, channels = shape.channels(), inner = step.gate.rows;
    float* states = history_of(batch, shape.memory_floats() + ring_depth() * channels);
    float *projected = first_.reserve(tokens * (channels + inner + 2 * shape.heads)),
          *gates = projected + tokens * channels;
    float *steps = gates + tokens * inner, *rates = steps + tokens * shape.heads,
          *filtered = second_.reserve(tokens * channels);
    const Product products[] = {{&step.in, 0, tokens, projected},
                                {&step.gate, 0, tokens, gates},
                                {&step.step, 0, tokens, steps},
                                {step.rate ? &*step.rate : nullptr, 0, tokens, rates}};
    multiplier_.run(std::span(products).first(step.rate ? 4 : 3), batch.normed);
    for_each_filtered(batch, step.in, step.taps, projected, states + shape.memory_floats(), filtered,
                      [&](const ConvToken& token, int64_t first) {
                        filter(token, step.taps_bias.empty() ? nullptr : &step.taps_bias[first]);
                      });
    const auto norm_runs = [](float* row, const Vector& gain, float epsilon, int64_t size) {
      for (int64_t at = 0; at < std::ssize(gain); at += size) rms_norm(row + at, &gain[at], epsilon, size, row + at);
    };
    if (!step.key_gain.empty())
      for_each_token(batch, [&](int64_t token) {
        norm_runs(filtered + token * channels, step.key_gain, step.key_epsilon, shape.key_size);
      });

    float* mixed = projected;
    const RecurrentBatch heads{
        shape, filtered, steps, rates, step.step_bias.data(), step.decay.data(), or_null(step.skip), states, mixed};
    // A thread takes neighbouring heads, since each fetches the next one's state.
    const int32_t tasks = std::min(shape.heads, 2 * pool_.size());
    pool_.for_each(tasks, [&](int64_t task, int thread) {
      const auto start_of = [&](int64_t share) { return static_cast<int32_t>(share * shape.heads / tasks); };
      recur(heads, start_of(task), start_of(task + 1), batch.position, tokens, scratch_[thread].heads);
    });
    for_each_token(batch, [&](int64_t token) {
      float* row = mixed + token * inner;
      if (shape.delta_rule) norm_runs(row, step.norm, settings_.norm_epsilon, step.norm_size);
      apply_gates(gates + token * inner, true, inner, row);
      if (!shape.delta_rule) norm_runs(row, step.norm, settings_.norm_epsilon, step.norm_size);
    });
    project_back(step.out, mixed, batch);
  }

  void run(const AttentionStep& step, const Batch& batch) {
    const int64_t size = settings_.head_size, heads = settings_.heads, group = heads / settings_.kv_heads,
                  tokens = batch.tokens;
    float* queries = first_.reserve(tokens * (step.query.rows + 2 * step.key.rows + heads));
    float *keys = queries + tokens * step.query.rows, *values = keys + tokens * step.key.rows,
          *gates = values + tokens * step.key.rows;
    const Product products[] = {{&step.query, 0, tokens, queries, or_null(step.query_bias)},
                                {&step.key, 0, tokens, keys, or_null(step.key_bias)},
                                {&step.value, 0, tokens, values, or_null(step.value_bias)},
                                {step.head_gate ? &*step.head_gate : nullptr, 0, tokens, gates}};
    multiplier_.run(std::span(products).first(step.head_gate ? 4 : 3), batch.normed);
    const int64_t reach = step.window > 0 ? step.window + kRewindDepth : 0;
    KvCache& cache = caches_.try_emplace(batch.step, cache_type_, settings_.kv_heads, size, reach).first->second;
    cache.reserve(batch.position, batch.position + tokens);
    Rotations& rotations = rotations_[step.window > 0 ? 1 : 0];
    rotations.prepare(batch);
    const auto place_head = [&](float* head, const Vector& norm, int64_t token, float* out) {
      if (!norm.empty() && !settings_.qk_norm_last) rms_norm(head, norm.data(), settings_.norm_epsilon, size, head);
      rotations.apply(head, size, program().pairs_adjacent, token, out);
      if (!norm.empty() && settings_.qk_norm_last) rms_norm(out, norm.data(), settings_.norm_epsilon, size, out);
    };
    pool_.for_each(settings_.kv_heads, [&](int64_t head, int thread) {
      float* key = scratch_[thread].heads.reserve(size);
      for (int64_t token = 0; token < tokens; ++token) {
        const int64_t at = token * step.key.rows + head * size;
        place_head(keys + at, step.key_norm, token, key);
        cache.store(head, batch.position + token, key, values + at);
      }
    });

    // The queries that share a KV head are taken a few at a time, so that each cached vector serves them all.
    constexpr int64_t kPerTask = 8 * KvCache::kQueries;
    const int64_t count = tokens * group, tasks_per_head = (count + kPerTask - 1) / kPerTask,
                  stride = step.query.rows / heads;
    float* mixed = second_.reserve(tokens * heads * size);
    pool_.for_each(settings_.kv_heads * tasks_per_head, [&](int64_t task, int thread) {
      const int64_t head = task / tasks_per_head, start = (tasks_per_head - 1 - task % tasks_per_head) * kPerTask;
      const auto index_of = [&](int64_t query) { return query / group * heads + head * group + query % group; };
      float* placed = scratch_[thread].heads.reserve(KvCache::kQueries * size);
      for (int64_t first = start; first < std::min(count, start + kPerTask); first += KvCache::kQueries) {
        std::array<KvCache::Query, KvCache::kQueries> together;
        const int64_t taken = std::min(KvCache::kQueries, count - first);
        for (int64_t i = 0; i < taken; ++i) {
          const int64_t token = (first + i) / group, index = index_of(first + i), end = batch.position + token + 1;
          place_head(queries + index * stride, step.query_norm, token, placed + i * size);
          together[i] = {placed + i * size, step.window > 0 ? std::max<int64_t>(end - step.window, 0) : 0, end,
                         mixed + index * size};
        }
        cache.attend(head, std::span(together).first(taken), scratch_[thread].scores);
        for (int64_t i = 0; i < taken; ++i) {
          const int64_t index = index_of(first + i);
          if (step.head_gate) scale_by_sigmoid(gates[index], size, together[i].out);
          if (settings_.value_gates) apply_gates(queries + index * stride + size, false, size, together[i].out);
        }
      }
    });
    project_back(step.out, mixed, batch, or_null(step.out_bias));
  }

  void run(const SharedExpert& shared, const Batch& batch) {
    const DenseStep& expert = shared.expert;
    float *inner = first_.reserve(batch.tokens * expert.up.rows), *scores = second_.reserve(batch.tokens);
    multiply({{&shared.router, 0, batch.tokens, scores},
              {.matrix = &expert.up, .first_row = 0, .tokens = batch.tokens, .out = inner, .gate = &expert.gate}},
             batch.normed);
    for_each_token(
        batch, [&](int64_t token) { scale_by_sigmoid(scores[token], expert.up.rows, inner + token * expert.up.rows); });
    project_back(expert.down, inner, batch);
  }

  void run(const RoutedStep& step, const Batch& batch) {
    const int64_t experts = settings_.experts, used = settings_.experts_used, width = settings_.hidden,
                  count = batch.tokens * used;
    float* scores = first_.reserve(batch.tokens * experts);
    multiply({{&step.router, 0, batch.tokens, scores}}, batch.normed);
    std::vector<Choice> choices(count);
    for (int64_t token = 0; token < batch.tokens; ++token) {
      route(scores + token * experts, or_null(step.expert_bias), routing_of(settings_), &choices[token * used]);
    }
    const ExpertRows sorted(choices, static_cast<int32_t>(used));
    float *inner = first_.reserve(count * settings_.expert_width), *results = results_.reserve(count * width);
    std::vector<Product> ups, downs;
    for (const auto& [index, first_row, tokens] : sorted.ranges) {
      const DenseStep& expert = step.experts[index];
      ups.push_back(
          {&expert.up, first_row, tokens, inner + first_row * settings_.expert_width, nullptr, false, &expert.gate});
      downs.push_back({&expert.down, first_row, tokens, results + first_row * width});
    }
    multiplier_.run(ups, [&](int64_t row, float* scratch) { return batch.normed(sorted.token_of_row[row], scratch); });
    multiplier_.run(downs, rows_of(inner, settings_.expert_width));
    // Only now may the hidden state change, since the experts have read it.
    if (step.shared) run(*step.shared, batch);
    pool_.for_each(batch.tokens, [&](int64_t token, int /*thread*/) {
      if (!batch.adds && !step.shared) std::fill_n(batch.result + token * width, width, 0.0F);
      for (int64_t i = token * used; i < (token + 1) * used; ++i) {
        add_scaled(results + sorted.row_of_choice[i] * width, choices[i].weight, width, batch.result + token * width);
      }
    });
  }

  struct Scratch {
    Buffer<float> heads, scores;
  };

  const Settings& settings_;
  ThreadPool& pool_;
  Type cache_type_;
  Rotations rotations_[2];  ///< For full attention, and for windows.
  Multiplier multiplier_;
  Buffer<float> first_, second_, results_, unnormed_;  ///< An operation's intermediate rows.
  std::vector<Scratch> scratch_;
  std::map<size_t, KvCache> caches_;                       ///< By step.
  std::map<size_t, History> histories_, saved_histories_;  ///< By step.
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const Program& program, Precision precision, ThreadPool& pool) {
  return std::make_unique<cpu::CpuBackend>(program, precision, pool);
}

}  // namespace lfm
