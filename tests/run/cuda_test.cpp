// The CUDA backend, on a simulated GPU always, and on a real one where there is one.
#include "lib/model/forms.h"
#include "lib/run/cuda/cuda_backend.h"
#include "quant/sixteen.h"
#include "tests/run/cases.h"
#include "tests/run/random_weights.h"
#include "tests/run/simulated_gpu.h"

namespace lfm {
namespace {

using testing::all_logits, testing::Case, testing::difference, testing::Weights;

TEST(Sixteen, EqualsTheSimdDecoders) {
  for (const Type type : testing::multiplied_types()) {
    const Weights weights(type, 1, 1024);
    std::vector<float> values(1024);
    EXPECT_TRUE(sixteen::visit_type(type, [&](auto tag) {
      const auto* row = reinterpret_cast<const uint8_t*>(weights.bytes.data());
      for (int piece = 0; piece < 64; ++piece)
        sixteen::decode<decltype(tag)::kType>(row, piece, 1024, &values[16 * piece]);
    }));
    EXPECT_EQ(values, weights.values) << name_of(type);
  }
}

class Cuda : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      require_device(GetParam() == "gpu" ? Device::Cuda : Device::Cpu);
    } catch (const Error& error) {
      GTEST_SKIP() << error.cause();
    }
  }

  static std::unique_ptr<Backend> backend(const Program& program, Precision precision) {
    return cuda::make_backend(program, precision, GetParam() == "gpu" ? cuda::open_gpu() : testing::simulated_gpu());
  }
};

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
    constexpr int64_t kWidth = 4096 + 256;  // More than one tile of columns.
    const Weights weights(type, 11, kWidth);
    const Program program{.settings = {.vocabulary = 11, .hidden = kWidth, .norm_epsilon = 1e-5F},
                          .head = weights.matrix,
                          .final_norm = testing::random_values(kWidth, 7)};
    for (const int64_t tokens : {2, 5}) {
      const std::vector<float> hidden = testing::random_values(tokens * kWidth, 8);
      std::vector<float> expected(tokens * 11), found(expected.size());
      make_cpu_backend(program, Precision::Exact, pool)->compute_logits(hidden, expected);
      for (const auto& [precision, limit] : {std::pair{Precision::Exact, 1e-5}, {Precision::Fast, 5e-3}}) {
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
