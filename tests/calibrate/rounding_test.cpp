// The arithmetic of calibration, against plain loops in double precision.
#include <algorithm>
#include <cmath>
#include <random>

#include "lib/calibrate/allocate.h"
#include "lib/calibrate/kernels.h"
#include "lib/calibrate/metric.h"
#include "lib/calibrate/moments.h"
#include "quant/codec.h"
#include "tests/support/instruction_sets.h"

namespace lfm::testing {
namespace {

Dense gaussian(int64_t rows, int64_t columns, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Dense result(rows, columns);
  for (float& value : result.values) value = normal(random);
  return result;
}

/// left × rightᵀ
Dense plain_product(ConstView left, ConstView right) {
  const Dense a(left), b(right);
  Dense result(a.rows, b.rows);
  for (int64_t i = 0; i < a.rows * b.rows; ++i) {
    const float *x = a.row(i / b.rows).data(), *y = b.row(i % b.rows).data();
    double sum = 0;
    for (int64_t k = 0; k < a.columns; ++k) sum += double{x[k]} * y[k];
    result.values[i] = static_cast<float>(sum);
  }
  return result;
}

double squared_distance(const Dense& a, const Dense& b) {
  double sum = 0;
  for (size_t i = 0; i < a.values.size(); ++i) sum += std::pow(a.values[i] - b.values[i], 2);
  return sum;
}

/// Inputs with most of their energy in eight directions, which run through all columns.
Dense correlated_inputs(int64_t tokens, int64_t columns, unsigned seed) {
  Dense inputs = plain_product(gaussian(tokens, 8, seed).view(), gaussian(columns, 8, 99).view());
  const Dense noise = gaussian(tokens, columns, seed + 1);
  for (size_t i = 0; i < inputs.values.size(); ++i) inputs.values[i] += noise.values[i];
  return inputs;
}

class Rounding : public OnEachInstructionSet {
 protected:
  Moments::Sums sums_of(const Dense& inputs, const Dense& misses = {}) {
    Moments moments;
    moments.add(inputs.values, inputs.columns, misses.values, pool);
    return std::move(moments).finish(pool);
  }

  Dense fitted(const Metric& metric, const Dense& weights, Type type, const Dense& pull = {}) {
    std::vector<std::byte> bytes(bytes_for(type, weights.values.size()));
    cost = metric.fit(weights, {pull, 2}, type, bytes, pool);
    Dense result(weights.rows, weights.columns);
    decode(type, bytes, result.values);
    return result;
  }

  static Dense rounded_alone(const Dense& weights, Type type) {
    std::vector<std::byte> bytes(bytes_for(type, weights.values.size()));
    encode({type}, weights.values, bytes);
    Dense result(weights.rows, weights.columns);
    decode(type, bytes, result.values);
    return result;
  }

  ThreadPool pool{2};
  double cost = 0;
};
INSTANTIATE_TEST_SUITE_P(On, Rounding, OnEachInstructionSet::all(), OnEachInstructionSet::name);

TEST_P(Rounding, ProductsOfAnyShapeEqualPlainOnes) {
  for (const auto& [rows, others, depth] : {std::tuple(1, 1, 1), {3, 130, 1100}, {197, 45, 33}}) {
    const Dense left = gaussian(rows, depth, 1), right = gaussian(depth, others, 2);
    Dense expected = plain_product(left.view(), right.view().transposed());
    for (float& value : expected.values) value = 1 - 2 * value;
    for (const bool rounded : {false, true}) {
      Dense found(rows, others);
      std::ranges::fill(found.values, 1);
      add_product(found.view(), left.view(), right.view().transposed(), {.factor = -2, .rounded = rounded}, pool);
      EXPECT_LT(squared_distance(found, expected) / (4.0 * rows * others * depth), rounded ? 1e-4 : 1e-10) << rows;
    }
  }
}

TEST_P(Rounding, FeedbackCutsTheErrorOfOutputsOnNewInputsInEveryType) {
  // 544 columns end in a short piece, and 19 rows in a short batch.
  for (const int64_t columns : {512, 544}) {
    Moments::Sums sums = sums_of(correlated_inputs(3000, columns, 1));
    const Metric metric(std::move(sums.products), columns, sums.tokens, 0, pool);
    const Dense weights = gaussian(19, columns, 3), inputs = correlated_inputs(100, columns, 5);
    const Dense right = plain_product(inputs.view(), weights.view());
    std::vector<Type> types = candidate_types(columns);
    types.push_back(Type::Q4_0);
    for (const Type type : types) {
      const auto error = [&](const Dense& rounded) {
        return squared_distance(plain_product(inputs.view(), rounded.view()), right);
      };
      // Eight ninths of the energy can be made up for.
      EXPECT_LT(error(fitted(metric, weights, type)), 0.3 * error(rounded_alone(weights, type))) << name_of(type);
    }
  }
}

TEST_P(Rounding, WithoutTokensTheErrorIsPlainAndNoWorseThanTheUsualEncoders) {
  Dense weights = gaussian(20, 256, 1);
  std::ranges::fill(weights.row(3), 0);
  std::ranges::fill(weights.row(4), 0.25F);
  const Metric unseen({}, 256, 0, 0, pool), silent(Dense(256, 256), 256, 50, 0, pool);
  for (const Type type : candidate_types(256)) {
    const Dense found = fitted(unseen, weights, type);
    const double error = squared_distance(found, weights);
    EXPECT_NEAR(cost, error, 1e-3 * error) << name_of(type);
    EXPECT_LT(error, squared_distance(rounded_alone(weights, type), weights)) << name_of(type);
    EXPECT_EQ(max_magnitude(found.row(3)), 0);
    EXPECT_EQ(fitted(silent, weights, type).values, found.values);
  }
}

TEST_P(Rounding, APullMovesTheMatrixToTheOneThatGivesTheWantedOutputs) {
  const Dense inputs = correlated_inputs(3000, 544, 1), weights = gaussian(6, 544, 2), change = gaussian(6, 544, 3);
  Moments::Sums sums = sums_of(inputs, plain_product(inputs.view(), change.view()));
  // Claiming many tokens leaves the least damping.
  const Metric metric(std::move(sums.products), 544, 1'000'000, 0, pool);
  Dense wanted = weights;
  for (size_t i = 0; i < wanted.values.size(); ++i) wanted.values[i] += change.values[i];
  EXPECT_LT(squared_distance(fitted(metric, weights, Type::Q8_0, sums.misses), wanted),
            0.25 * squared_distance(weights, wanted));
}

TEST_P(Rounding, OneHugeTokenDoesNotTakeOverTheMoments) {
  Dense inputs = gaussian(200, 32, 1);
  inputs.row(0)[7] = 5000;
  const Moments::Sums sums = sums_of(inputs);
  EXPECT_LT(sums.products.row(7)[7], 2.5 * sums.products.row(8)[8]);
}

TEST_P(Rounding, DivergenceOfLogitsIsKl) {
  const std::vector<float> right = {std::log(0.5F) + 9, std::log(0.25F) + 9, std::log(0.25F) + 9}, even = {-3, -3, -3};
  EXPECT_NEAR(divergence_of_logits(right, even), 0.5 * std::log(1.5) + 0.5 * std::log(0.75), 1e-5);
}

TEST(Allocation, BytesGoWhereTheySaveMostAndStayWithinTheBudget) {
  const auto matrix = [](double sensitivity) {
    return std::vector<TypeOption>{
        {Type::Q2_K, 20, 16 * sensitivity}, {Type::Q3_K, 30, 4 * sensitivity}, {Type::Q4_K, 40, sensitivity}};
  };
  const WeightKey dull{0, Role::Up}, keen{1, Role::Up};
  const TypeOptions options = {{dull, matrix(1)}, {keen, matrix(5)}};
  EXPECT_EQ(allocate(options, 0), (Types{{dull, Type::Q2_K}, {keen, Type::Q2_K}}));
  EXPECT_EQ(allocate(options, 69), (Types{{dull, Type::Q2_K}, {keen, Type::Q4_K}}));
  EXPECT_EQ(allocate(options, 70), (Types{{dull, Type::Q3_K}, {keen, Type::Q4_K}}));
}

}  // namespace
}  // namespace lfm::testing
