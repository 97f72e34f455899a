// The matrix kernels against plain double arithmetic on the decoded weights.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "lib/run/cpu/kv_cache.h"
#include "lib/run/cpu/multiplier.h"
#include "lib/run/cpu/recur.h"
#include "lib/run/cpu/rows.h"
#include "quant/codec.h"
#include "tests/run/random_weights.h"
#include "tests/support/instruction_sets.h"

namespace lfm {
namespace {

using Kernels = testing::OnEachInstructionSet;

using testing::multiplied_types, testing::random_values, testing::Weights;

/// Whole numbers up to 127 times a power of two, with 127 in every block, so that neither int8 nor BF16 rounds them.
std::vector<float> exact_activations(size_t count) {
  std::mt19937 random(1);
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    const int level = i % 32 == i / 32 % 32 ? 127 : static_cast<int>(random() % 255) - 127;
    values[i] = std::ldexp(static_cast<float>(level), -5 - static_cast<int>(i / 32 % 3));
  }
  return values;
}

std::vector<float> multiply(const Matrix& matrix, std::span<const float> inputs, Precision precision = Precision::Fast,
                            int threads = 2) {
  const int64_t tokens = std::ssize(inputs) / matrix.columns;
  std::vector<float> out(tokens * matrix.rows, NAN);
  ThreadPool pool(threads);
  const cpu::Product product{&matrix, 0, tokens, out.data()};
  cpu::Multiplier(precision, pool).run({&product, 1}, [&](int64_t row, float*) {
    return &inputs[row * matrix.columns];
  });
  return out;
}

/// The largest error, as a share of the sum of the magnitudes of a result's terms.
double worst_error(const Weights& weights, std::span<const float> inputs, const std::vector<float>& out) {
  const Matrix& matrix = weights.matrix;
  double worst = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    const float *row = &weights.values[i % matrix.rows * matrix.columns],
                *input = &inputs[i / matrix.rows * matrix.columns];
    double sum = 0, magnitude = 0;
    for (int64_t k = 0; k < matrix.columns; ++k) {
      const double term = static_cast<double>(row[k]) * input[k];
      sum += term;
      magnitude += term < 0 ? -term : term;
    }
    worst = std::isnan(out[i]) ? HUGE_VAL : std::max(worst, std::abs(out[i] - sum) / magnitude);
  }
  return worst;
}

TEST_P(Kernels, EveryTypeAndBatchSizeEqualsPlainArithmetic) {
  ASSERT_EQ(multiplied_types().size(), 16);
  for (const Type type : multiplied_types()) {
    const int64_t columns = info(type).block_values == 256 ? 768 : 608;  // The last chunk and run are partial.
    const Weights weights(type, 45, columns);
    for (const int tokens : {1, 2, 3, 4, 5, 11, 23}) {
      const std::vector<float> inputs = exact_activations(tokens * columns);
      EXPECT_LT(worst_error(weights, inputs, multiply(weights.matrix, inputs)), 2e-6)
          << name_of(type) << " x " << tokens;
    }
  }
}

TEST_P(Kernels, LargeBatchesTakeSeveralBlocksOfRowsAtOnce) {
  for (const Type type : {Type::Q4_K, Type::BF16}) {
    const Weights weights(type, 205, 512);
    const std::vector<float> inputs = exact_activations(259 * 512);
    EXPECT_LT(worst_error(weights, inputs, multiply(weights.matrix, inputs, Precision::Fast, 1)), 2e-6)
        << name_of(type);
  }
}

TEST_P(Kernels, TheLargestCodesAndActivationsDoNotOverflow) {
  for (const Type type : multiplied_types()) {
    if (!is_quantized(type) || !can_encode(type)) continue;
    Weights weights(type, 2, 256);
    for (size_t i = 0; i < 512; ++i) weights.values[i] = (i % 16 == 0) == (i < 256) ? -1 : 1;
    encode({type}, weights.values, weights.bytes);
    decode(type, weights.bytes, weights.values);
    for (const int tokens : {1, 6}) {
      const std::vector<float> inputs(tokens * 256, -127);
      EXPECT_LT(worst_error(weights, inputs, multiply(weights.matrix, inputs)), 2e-6) << name_of(type);
    }
  }
}

TEST_P(Kernels, OnlyTheStatedPrecisionsRoundActivations) {
  const std::vector<float> inputs = random_values(9 * 256, 4);
  const Weights floats(Type::BF16, 32, 256), blocks(Type::Q4_K, 32, 256);
  EXPECT_LT(worst_error(floats, inputs, multiply(floats.matrix, inputs, Precision::Standard)), 1e-6);
  EXPECT_LT(worst_error(blocks, inputs, multiply(blocks.matrix, inputs, Precision::Exact)), 1e-6);
  EXPECT_LT(worst_error(blocks, inputs, multiply(blocks.matrix, inputs, Precision::Standard)), 3e-3);
}

TEST_P(Kernels, ANaNActivationReachesTheResult) {
  std::vector<float> inputs = random_values(256, 5);
  inputs[100] = NAN;
  EXPECT_TRUE(std::isnan(multiply(Weights(Type::Q6_K, 1, 256).matrix, inputs)[0]));
}

TEST_P(Kernels, ATokensResultDoesNotDependOnItsSmallBatch) {
  const std::vector<float> inputs = random_values(kStableBatch * 512, 6);
  for (const Type type : multiplied_types()) {
    const Weights weights(type, 40, 512);
    const std::vector<float> together = multiply(weights.matrix, inputs);
    EXPECT_EQ(multiply(weights.matrix, std::span(inputs).last(512)), std::vector(together.end() - 40, together.end()))
        << name_of(type);
  }
}

TEST_P(Kernels, AttentionEqualsPlainArithmetic) {
  constexpr size_t kSize = 84, kPositions = 150;  // A whole strip of vectors and a part, over three pages.
  const std::vector<float> keys = random_values(kPositions * kSize, 7), values = random_values(kPositions * kSize, 8);
  const std::vector<float> inputs = random_values(cpu::KvCache::kQueries * kSize, 9);
  for (const auto& [type, limit] : {std::pair{Type::F32, 2e-6}, {Type::F16, 2e-3}}) {
    cpu::KvCache cache(type, 2, kSize);
    cache.reserve(0, kPositions);
    for (size_t p = 0; p < kPositions; ++p) cache.store(1, p, &keys[p * kSize], &values[p * kSize]);
    std::vector<cpu::KvCache::Query> queries;
    std::vector<float> out(inputs.size());
    cpu::Buffer<float> scratch;
    for (const int64_t seen : {1, 17, 64, 65, 149, 150}) {
      const size_t at = queries.size() * kSize;
      queries.push_back({&inputs[at], 0, seen, &out[at]});
      cache.attend(1, queries, scratch);
      std::vector<double> sums(kSize);
      double total = 0;
      for (int64_t p = 0; p < seen; ++p) {
        const double weight =
            std::exp(std::inner_product(&inputs[at], &inputs[at] + kSize, &keys[p * kSize], 0.0) / std::sqrt(kSize));
        total += weight;
        for (size_t i = 0; i < kSize; ++i) sums[i] += weight * values[p * kSize + i];
      }
      for (size_t i = 0; i < kSize; ++i)
        ASSERT_NEAR(out[at + i], sums[i] / total, limit) << name_of(type) << " " << seen;
    }
  }
}

/// The recurrence as it is defined, in double precision.
std::vector<double> recur_step_by_step(const RecurrentBatch& batch, int64_t tokens) {
  const Recurrence& shape = batch.shape;
  std::vector<double> state(shape.key_size * shape.value_size), results;
  for (int64_t token = 0; token < tokens; ++token) {
    const float *row = batch.filtered + token * shape.channels(), *key = row + shape.keys_at;
    const double step = std::log1p(std::exp(double{batch.steps[token]} + *batch.step_bias));
    for (double& value : state) value *= std::exp(*batch.decay * step);
    for (int32_t column = 0; column < shape.value_size; ++column) {
      double *cells = &state[column * shape.key_size], update = row[shape.values_at + column];
      if (shape.delta_rule) update -= std::inner_product(key, key + shape.key_size, cells, 0.0);
      update *= shape.delta_rule ? 1 / (1 + std::exp(-batch.rates[token])) : step;
      for (int32_t k = 0; k < shape.key_size; ++k) cells[k] += key[k] * update;
      results.push_back(std::inner_product(cells, cells + shape.key_size, row + shape.queries_at, 0.0));
    }
  }
  return results;
}

TEST_P(Kernels, GatesTapsAndActivationsEqualPlainArithmetic) {
  constexpr int64_t kHeads = 3, kSize = 19, kCount = kHeads * kSize;
  const std::vector<float> x = random_values(kCount, 20), y = random_values(2 * kCount, 21),
                           taps = random_values(2 * kCount, 22);
  const auto silu = [](double value) { return value / (1 + std::exp(-value)); };
  const auto expect = [&](const char* name, const auto& change, const auto& plain) {
    std::vector<float> values = x;
    change(values.data());
    for (int64_t i = 0; i < kCount; ++i) ASSERT_NEAR(values[i], plain(i), 5e-6) << name << " " << i;
  };
  expect(
      "gates", [&](float* values) { cpu::apply_gates(y.data(), true, kCount, values); },
      [&](int64_t i) { return x[i] * silu(y[i]); });
  expect(
      "outer gates", [&](float* values) { cpu::apply_outer_gates(y.data(), kHeads, &y[kHeads], kSize, values); },
      [&](int64_t i) { return x[i] * silu(silu(y[i / kSize]) * y[kHeads + i % kSize]); });
  expect(
      "product", [&](float* values) { cpu::multiply_values(x.data(), y.data(), kCount, values); },
      [&](int64_t i) { return x[i] * y[i]; });
  expect(
      "squares", [&](float* values) { cpu::square_positives(kCount, values); },
      [&](int64_t i) { return std::pow(std::max(x[i], 0.0F), 2); });
  for (const float cap : {0.01F, 15.0F})
    expect(
        "cap", [&](float* values) { cpu::apply_cap(cap, kCount, values); },
        [&](int64_t i) { return cap * std::tanh(double{x[i]} / cap); });
  std::vector<float> history = y;
  expect(
      "taps",
      [&](float* values) {
        cpu::filter({x.data(), taps.data(), history.data(), 2, 2, 1, kCount, kCount, values}, &y[kCount]);
      },
      [&](int64_t i) { return silu(double{taps[i]} * y[i] + double{taps[kCount + i]} * x[i] + y[kCount + i]); });

  std::vector<float> damaged(kCount, NAN);
  cpu::square_positives(kCount, damaged.data());
  damaged[0] = HUGE_VALF;
  cpu::apply_cap(15, kCount, damaged.data());
  EXPECT_TRUE(std::ranges::all_of(damaged, [](float value) { return std::isnan(value); }));
}

TEST_P(Kernels, ARecurrenceInChunksEqualsOneStepByStepInAnyBatches) {
  constexpr int32_t kKeys = 131, kValues = 84, kTokens = 70;
  const std::vector<float> steps = random_values(kTokens, 11), rates = random_values(kTokens, 12);
  std::vector<float> filtered = random_values(kTokens * (2 * kKeys + kValues), 10);
  for (float& value : filtered) value /= 12;
  const float bias = 0.3F;
  cpu::Buffer<float> memory, scratch;
  for (const auto& [delta_rule, decay] : {std::pair{false, -0.02F}, {true, -0.02F}, {false, -30.0F}}) {
    const Recurrence shape{1, 1, kKeys, kValues, delta_rule, false, 0, kKeys, 2 * kKeys};
    std::fill_n(memory.reserve(shape.memory_floats()), shape.memory_floats(), 0.0F);
    const float rate_of_decay = decay;
    const auto from = [&](int64_t token, float* out) {
      return RecurrentBatch{shape,
                            &filtered[token * shape.channels()],
                            &steps[token],
                            &rates[token],
                            &bias,
                            &rate_of_decay,
                            nullptr,
                            memory.get(),
                            out};
    };
    std::vector<float> whole(kTokens * kValues), parts(whole.size());
    cpu::recur(from(0, whole.data()), 0, 1, 0, kTokens, scratch);
    const std::vector<double> expected = recur_step_by_step(from(0, nullptr), kTokens);
    for (size_t i = 0; i < whole.size(); ++i) ASSERT_NEAR(whole[i], expected[i], 1e-6) << i;
    for (const int64_t batch : {1, 7, 35}) {
      for (int64_t token = 0; token < kTokens; token += batch)
        cpu::recur(from(token, &parts[token * kValues]), 0, 1, token, batch, scratch);
      EXPECT_EQ(parts, whole) << batch;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, Kernels, Kernels::all(), Kernels::name);

}  // namespace
}  // namespace lfm
