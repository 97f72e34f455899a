// The CUDA backend, on a simulated GPU always, and on a real one where there is one.
#include <deque>

#include "lib/model/forms.h"
#include "lib/run/cuda/cuda_backend.h"
#include "lib/run/cuda/memory.h"
#include "tests/run/cases.h"
#include "tests/run/random_weights.h"
#include "tests/run/simulated_gpu.h"

namespace lfm {
namespace {

using testing::all_logits, testing::Case, testing::difference, testing::Weights;

class Cuda : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      require_device(GetParam() == "gpu" ? Device::Cuda : Device::Cpu);
    } catch (const Error& error) {
      GTEST_SKIP() << error.cause();
    }
  }

  static bool is_real() { return GetParam() == "gpu"; }
  static std::unique_ptr<cuda::Gpu> gpu() { return is_real() ? cuda::open_gpu() : testing::simulated_gpu(); }
  static std::unique_ptr<Backend> backend(const Program& program, Precision precision) {
    return cuda::make_backend(program, precision, gpu());
  }
};

/// Random programs, in sizes that the stored models are too small for.
class Builder {
 public:
  /// `other` is the type of the value and up matrices.
  Builder(Type type, Type other, int64_t head_size) : type_(type), other_(other) {
    program.settings = {.vocabulary = 300, .hidden = 256, .norm_epsilon = 1e-5F};
    Settings& settings = program.settings;
    settings.context = 1 << 14;
    settings.heads = 2;
    settings.kv_heads = 1;
    settings.head_size = head_size;
    settings.conv_taps = 3;
    settings.rope_theta = 1e4;
    program.embedding = program.head = matrix(300, 256);
    program.final_norm = testing::random_values(256, 1);
  }

  void add_attention(int64_t window) {
    const int64_t size = program.settings.head_size;
    add(AttentionStep{.query = matrix(2 * size, 256),
                      .key = matrix(size, 256),
                      .value = matrix(size, 256, other_),
                      .out = matrix(256, 2 * size),
                      .window = window});
  }

  void add_convolution() { add(ConvStep{matrix(3 * 256, 256), matrix(256, 256), testing::random_values(3 * 256, 4)}); }
  void add_dense() { add(dense()); }

  void add_experts(int64_t count, int64_t used) {
    program.settings.experts = count;
    program.settings.experts_used = used;
    program.settings.expert_width = 256;
    // The bias decides, so that rounding cannot change a choice.
    RoutedStep step{matrix(count, 256), testing::random_values(count, 5)};
    for (float& bias : step.expert_bias) bias *= 100;
    for (int64_t i = 0; i < count; ++i) step.experts.push_back(dense());
    add(std::move(step));
  }

  Program program;

 private:
  Matrix matrix(int64_t rows, int64_t columns) { return matrix(rows, columns, type_); }
  Matrix matrix(int64_t rows, int64_t columns, Type type) {
    return weights_.emplace_back(type, rows, columns, weights_.size(), 1.0F / 16).matrix;
  }
  DenseStep dense() { return {matrix(256, 256), matrix(256, 256, other_), matrix(256, 256)}; }
  void add(decltype(Step::operation) operation) {
    program.steps.push_back({0, Vector(256, 1), {}, std::move(operation)});
  }

  Type type_, other_;
  std::deque<Weights> weights_;
};

testing::Tokens some_tokens(int64_t count) {
  testing::Tokens tokens(count);
  for (int64_t i = 0; i < count; ++i) tokens[i] = static_cast<TokenId>(i * i % 293);
  return tokens;
}

/// Feeds batches of these sizes, and gives the largest difference from the CPU's exact logits.
double difference_from_cpu(std::unique_ptr<Backend> backend, const std::vector<int64_t>& batches) {
  ThreadPool pool(2);
  Session cpu(backend->program(), Precision::Exact, pool), session(std::move(backend));
  double worst = 0;
  for (const int64_t count : batches) {
    const testing::Tokens tokens = some_tokens(count);
    worst = std::max(worst, difference(all_logits(session, tokens), all_logits(cpu, tokens)));
  }
  return worst;
}

TEST_P(Cuda, DecodesEachTypeAsTheSimdCodeDoes) {
  const std::unique_ptr<cuda::Gpu> device = gpu();
  for (const Type type : testing::multiplied_types()) {
    const Weights weights(type, 3, 1024);
    cuda::Memory memory(*device);
    cuda::Memory::Buffer buffer;
    std::vector<float> values(weights.values.size());
    const cuda::Typed out = memory.reserve(buffer, Type::F32, values.size());
    device->launch(cuda::Unpack{memory.of(weights.matrix), out});
    device->download(out.data, std::as_writable_bytes(std::span(values)));
    EXPECT_EQ(values, weights.values) << name_of(type);
  }
}

TEST_P(Cuda, AttendsOverLongContextsWithEachHeadSize) {
  for (const int64_t size : {40, 64, 128, 256}) {
    for (const int64_t window : {0, 70}) {
      if (!is_real() && size > 40 && window > 0) continue;
      Builder builder(Type::F32, Type::F32, size);
      builder.add_attention(window);
      // On to several spans, and through a recording on each side of that.
      std::vector<int64_t> batches{20, 9};
      if (is_real() || size == 40) batches = {150, 103, 1, 1, 1, 1, 1, 1, 4};
      if (is_real()) batches.insert(batches.end(), {4500, 1, 1, 3});
      EXPECT_LT(difference_from_cpu(backend(builder.program, Precision::Standard), batches), 2e-3)
          << size << " " << window;
      if (!is_real()) continue;
      EXPECT_LT(difference_from_cpu(backend(builder.program, Precision::Exact), batches), 5e-5)
          << size << " " << window;
    }
  }
}

TEST_P(Cuda, RunsExpertsOfEachType) {
  for (const Type type : testing::multiplied_types()) {
    if (!is_real() && type != Type::Q6_K && type != Type::Q4_0) continue;
    Builder builder(type, type, 64);
    builder.add_experts(is_real() ? 40 : 3, 2);
    EXPECT_LT(difference_from_cpu(backend(builder.program, Precision::Fast), {is_real() ? 300 : 9, 1, 3}), 2e-2)
        << name_of(type);
  }
}

TEST_P(Cuda, AddsUpMoreExpertsThanABlockHasWarps) {
  Builder builder(Type::Q8_0, Type::Q8_0, 64);
  builder.add_experts(34, 14);
  EXPECT_LT(difference_from_cpu(backend(builder.program, Precision::Fast), {1}), 2e-2);
}

TEST_P(Cuda, GivesTheSameBitsInAnySmallBatch) {
  Builder builder(Type::Q4_K, Type::Q6_K, 128);
  builder.add_convolution();
  builder.add_attention(0);
  builder.add_dense();
  builder.add_experts(3, 2);
  const testing::Tokens tokens = some_tokens(kStableBatch), before = some_tokens(is_real() ? 254 : 2);
  Session alone(backend(builder.program, Precision::Fast)), together(backend(builder.program, Precision::Fast));
  alone.feed(before);
  together.feed(before);
  std::vector<float> expected;
  for (const TokenId& token : tokens) std::ranges::copy(alone.feed({&token, 1}), std::back_inserter(expected));
  EXPECT_EQ(all_logits(together, tokens), expected);
  EXPECT_LT(difference_from_cpu(backend(builder.program, Precision::Fast), {2, 1, 1}), 3e-2);
}

TEST_P(Cuda, EachFamilyEqualsTransformersInPrefillAndDecoding) {
  for (const char* name : testing::kModels) {
    SCOPED_TRACE(name);
    const Case test(name);
    const std::span<const TokenId> ids = test.ids;
    const auto expected = [&](size_t first, size_t count) {
      return std::span(test.logits_at(first).data(), count * test.model.settings.vocabulary);
    };
    for (const auto& [precision, limit] : {std::pair{Precision::Exact, 5e-5}, {Precision::Standard, 1e-2}}) {
      Session session(backend(test.program, precision));
      EXPECT_LT(difference(all_logits(session, ids.first(14)), expected(0, 14)), limit);
      EXPECT_LT(difference(all_logits(session, ids.subspan(14, 6)), expected(14, 6)), limit);
      // The first single token runs plainly, the second is recorded, and the third replays that.
      for (size_t i = 20; i < 23; ++i)
        EXPECT_LT(difference(session.feed(ids.subspan(i, 1)), expected(i, 1)), limit) << i;
      EXPECT_LT(difference(all_logits(session, ids.subspan(23, 3)), expected(23, 3)), limit);
    }
  }
}

TEST_P(Cuda, EachTypeEqualsTheCpu) {
  ThreadPool pool(1);
  for (const Type type : testing::multiplied_types()) {
    SCOPED_TRACE(name_of(type));
    constexpr int64_t kWidth = 4096 + 256;  // More than a warp takes at once.
    const Weights weights(type, 11, kWidth);
    const Program program{.settings = {.vocabulary = 11, .hidden = kWidth, .norm_epsilon = 1e-5F},
                          .head = weights.matrix,
                          .final_norm = testing::random_values(kWidth, 7)};
    for (const int64_t tokens : {2, 5}) {
      const std::vector<float> hidden = testing::random_values(tokens * kWidth, 8);
      std::vector<float> expected(tokens * 11), found(expected.size());
      make_cpu_backend(program, Precision::Exact, pool)->compute_logits(hidden, expected);
      for (const auto& [precision, limit] : {std::pair{Precision::Exact, 1e-5}, {Precision::Fast, 1e-2}}) {
        backend(program, precision)->compute_logits(hidden, found);
        EXPECT_LT(difference(found, expected), limit) << tokens;
      }
    }
  }
}

TEST_P(Cuda, RewindsToItsMarkAndTakesTheOrdersOfAGguf) {
  for (const char* name : {"lfm2", "llama", "lfm3", "qwen3_5", "mamba2", "slc2"}) {
    const Case test(name);
    const Program program =
        lower(with_tiled_heads(with_pairs(test.model, test.model.family->gguf_pairs_adjacent), true));
    Session session(backend(program, Precision::Exact));
    session.feed(std::span(test.ids).first(34));
    session.mark();
    session.feed(std::span(test.ids).subspan(34, 20));
    session.rewind(27);
    ASSERT_EQ(session.tokens().size(), 27);
    EXPECT_LT(difference(session.feed({&test.ids[27], 1}), test.logits_at(27)), 5e-5) << name;
  }
}

TEST_P(Cuda, ShowsTheSameInputsAsTheCpu) {
  Case test("lfm2_moe");
  const auto observed = [&](std::unique_ptr<Backend> watched) {
    std::map<const Matrix*, std::vector<float>> inputs;
    watched->observe_inputs(
        [&](const Matrix& matrix, std::span<const float> rows) { inputs[&matrix].assign(rows.begin(), rows.end()); });
    Session(std::move(watched)).feed(std::span(test.ids).first(3));
    return inputs;
  };
  auto found = observed(backend(test.program, Precision::Exact));
  const auto expected = observed(make_cpu_backend(test.program, Precision::Exact, test.pool));
  ASSERT_EQ(found.size(), expected.size());
  for (const auto& [matrix, rows] : expected) EXPECT_LT(difference(found[matrix], rows), 5e-5);
}

INSTANTIATE_TEST_SUITE_P(All, Cuda, ::testing::Values("simulated", "gpu"),
                         [](const auto& entry) { return entry.param; });

}  // namespace
}  // namespace lfm
