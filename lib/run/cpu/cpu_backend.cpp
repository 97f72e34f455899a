// Interprets a program's steps on the CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "lib/run/backend.h"
#include "lib/run/cpu/kv_cache.h"
#include "lib/run/cpu/multiplier.h"
#include "lib/run/cpu/rows.h"
#include "lib/run/routing.h"

namespace lfm {
namespace cpu {
namespace {

const float* or_null(const Vector& vector) { return vector.empty() ? nullptr : vector.data(); }

/// What every operation works on.
struct Batch {
  size_t step;
  int64_t position, tokens;
  float* hidden;
  Multiplier::RowSource normed;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Program& program, Precision precision, ThreadPool& pool)
      : Backend(program),
        settings_(program.settings),
        pool_(pool),
        cache_type_(precision == Precision::Exact ? Type::F32 : Type::F16),
        frequencies_(rope_frequencies(settings_)),
        multiplier_(precision, pool),
        scratch_(pool.size()) {}

  /// Large enough to spread the cost of unpacking weights, also over experts, and small enough to bound the buffers.
  int64_t batch_tokens() const override { return 512; }

  void run_steps(size_t first, size_t end, int64_t position, std::span<float> hidden) override {
    for (size_t index = first; index < end; ++index) {
      const Step& step = program().steps[index];
      const Batch batch{index, position, std::ssize(hidden) / settings_.hidden, hidden.data(),
                        normed(hidden.data(), step.norm)};
      std::visit([&](const auto& operation) { run(operation, batch); }, step.operation);
    }
  }

  void compute_logits(std::span<const float> hidden, std::span<float> logits) override {
    multiply({{&program().head, 0, std::ssize(hidden) / settings_.hidden, logits.data()}},
             normed(hidden.data(), program().final_norm));
  }

  void save_state() override { saved_histories_ = histories_; }
  void restore_state() override { histories_ = saved_histories_; }
  void observe_inputs(InputObserver observer) override { multiplier_.observe_inputs(std::move(observer)); }

 private:
  Multiplier::RowSource normed(const float* hidden, const Vector& gain) const {
    return [this, hidden, &gain](int64_t row, float* scratch) {
      rms_norm(hidden + row * settings_.hidden, gain.data(), settings_.norm_epsilon, settings_.hidden, scratch);
      return scratch;
    };
  }

  static Multiplier::RowSource rows_of(const float* data, int64_t width) {
    return [=](int64_t row, float* /*scratch*/) { return data + row * width; };
  }

  void multiply(std::initializer_list<Product> products, const Multiplier::RowSource& source) {
    multiplier_.run(products, source);
  }

  /// Adds the last product of an operation to the hidden state.
  void project_back(const Matrix& matrix, const float* rows, const Batch& batch, const float* bias = nullptr) {
    multiply({{&matrix, 0, batch.tokens, batch.hidden, bias, true}}, rows_of(rows, matrix.columns));
  }

  void run(const DenseStep& step, const Batch& batch) {
    float* inner = first_.reserve(batch.tokens * step.up.rows);
    multiply({{.matrix = &step.up, .first_row = 0, .tokens = batch.tokens, .out = inner, .gate = &step.gate}},
             batch.normed);
    project_back(step.down, inner, batch);
  }

  void run(const ConvStep& step, const Batch& batch) {
    const int64_t channels = settings_.hidden, depth = settings_.conv_taps - 1 + kRewindDepth;
    Vector& history = histories_[batch.step];
    history.resize(depth * channels);
    float *projected = first_.reserve(batch.tokens * step.in.rows), *mixed = second_.reserve(batch.tokens * channels);
    multiply({{&step.in, 0, batch.tokens, projected}}, batch.normed);
    const int64_t tasks = batch.tokens > kStableBatch ? pool_.size() : 1,
                  share = (channels + 64 * tasks - 1) / (64 * tasks) * 64;
    pool_.for_each((channels + share - 1) / share, [&](int64_t task, int /*thread*/) {
      const int64_t first = task * share;
      for (int64_t token = 0; token < batch.tokens; ++token) {
        convolve({projected + token * step.in.rows + first, &step.taps[first], &history[first], settings_.conv_taps,
                  depth, batch.position + token, channels, std::min(share, channels - first),
                  mixed + token * channels + first});
      }
    });
    project_back(step.out, mixed, batch);
  }

  /// For each token, the cosines of all pairs and then their sines. All layers share them.
  void prepare_rotations(const Batch& batch) {
    const int64_t size = settings_.head_size, pairs = size / 2;
    if (rotations_position_ == batch.position && std::ssize(rotations_) == batch.tokens * size) return;
    rotations_position_ = batch.position;
    rotations_.resize(batch.tokens * size);
    const float gain = rope_gain(settings_);
    for (int64_t i = 0; i < batch.tokens * pairs; ++i) {
      const int64_t token = i / pairs, pair = i % pairs;
      const float angle = static_cast<float>(batch.position + token) * frequencies_[pair];
      rotations_[token * size + pair] = gain * std::cos(angle);
      rotations_[token * size + pairs + pair] = gain * std::sin(angle);
    }
  }

  /// Applies the head's norm, if there is one, and its rotation.
  void place_head(float* head, const Vector& norm, int64_t token, float* out) const {
    const int64_t size = settings_.head_size;
    if (!norm.empty()) rms_norm(head, norm.data(), settings_.norm_epsilon, size, head);
    rotate(head, program().pairs_adjacent, &rotations_[token * size], &rotations_[token * size + size / 2], size / 2,
           out);
  }

  void run(const AttentionStep& step, const Batch& batch) {
    const int64_t size = settings_.head_size, group = settings_.heads / settings_.kv_heads, tokens = batch.tokens;
    float* queries = first_.reserve(tokens * (step.query.rows + 2 * step.key.rows));
    float *keys = queries + tokens * step.query.rows, *values = keys + tokens * step.key.rows;
    multiply({{&step.query, 0, tokens, queries, or_null(step.query_bias)},
              {&step.key, 0, tokens, keys, or_null(step.key_bias)},
              {&step.value, 0, tokens, values, or_null(step.value_bias)}},
             batch.normed);
    KvCache& cache = caches_.try_emplace(batch.step, cache_type_, settings_.kv_heads, size).first->second;
    cache.reserve(batch.position + tokens);
    prepare_rotations(batch);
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
    const int64_t count = tokens * group, tasks_per_head = (count + kPerTask - 1) / kPerTask;
    float* mixed = second_.reserve(tokens * step.query.rows);
    pool_.for_each(settings_.kv_heads * tasks_per_head, [&](int64_t task, int thread) {
      const int64_t head = task / tasks_per_head, start = (tasks_per_head - 1 - task % tasks_per_head) * kPerTask;
      float* placed = scratch_[thread].heads.reserve(KvCache::kQueries * size);
      for (int64_t first = start; first < std::min(count, start + kPerTask); first += KvCache::kQueries) {
        std::array<KvCache::Query, KvCache::kQueries> together;
        const int64_t taken = std::min(KvCache::kQueries, count - first);
        for (int64_t i = 0; i < taken; ++i) {
          const int64_t token = (first + i) / group,
                        at = token * step.query.rows + (head * group + (first + i) % group) * size;
          place_head(queries + at, step.query_norm, token, placed + i * size);
          together[i] = {placed + i * size, batch.position + token + 1, mixed + at};
        }
        cache.attend(head, std::span(together).first(taken), scratch_[thread].scores);
      }
    });
    project_back(step.out, mixed, batch, or_null(step.out_bias));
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
    float *inner = first_.reserve(count * settings_.expert_width), *results = second_.reserve(count * width);
    std::vector<Product> ups, downs;
    for (const auto& [index, first_row, tokens] : sorted.ranges) {
      const DenseStep& expert = step.experts[index];
      ups.push_back(
          {&expert.up, first_row, tokens, inner + first_row * settings_.expert_width, nullptr, false, &expert.gate});
      downs.push_back({&expert.down, first_row, tokens, results + first_row * width});
    }
    multiplier_.run(ups, [&](int64_t row, float* scratch) { return batch.normed(sorted.token_of_row[row], scratch); });
    multiplier_.run(downs, rows_of(inner, settings_.expert_width));
    pool_.for_each(batch.tokens, [&](int64_t token, int /*thread*/) {
      for (int64_t i = token * used; i < (token + 1) * used; ++i) {
        add_scaled(results + sorted.row_of_choice[i] * width, choices[i].weight, width, batch.hidden + token * width);
      }
    });
  }

  struct Scratch {
    Buffer<float> heads, scores;
  };

  const Settings& settings_;
  ThreadPool& pool_;
  Type cache_type_;
  Vector frequencies_, rotations_;
  int64_t rotations_position_ = -1;
  Multiplier multiplier_;
  Buffer<float> first_, second_;  ///< An operation's intermediate rows.
  std::vector<Scratch> scratch_;
  std::map<size_t, KvCache> caches_;                      ///< By step.
  std::map<size_t, Vector> histories_, saved_histories_;  ///< By step.
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const Program& program, Precision precision, ThreadPool& pool) {
  return std::make_unique<cpu::CpuBackend>(program, precision, pool);
}

}  // namespace lfm
