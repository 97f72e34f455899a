// The CPU's forward pass against transformers.
#include "lib/model/forms.h"
#include "tests/run/cases.h"
#include "tests/support/instruction_sets.h"

namespace lfm {
namespace {

using Forward = testing::OnEachInstructionSet;
using testing::all_logits, testing::Case, testing::difference, testing::kModels, testing::Tokens;

TEST_P(Forward, PrefillAndDecodingEqualTransformers) {
  for (const char* name : kModels) {
    SCOPED_TRACE(name);
    Case test(name);
    Session exact(test.program, Precision::Exact, test.pool), standard(test.program, Precision::Standard, test.pool);
    EXPECT_LT(difference(all_logits(exact, test.ids), test.logits), 2e-5);
    EXPECT_LT(difference(all_logits(standard, test.ids), test.logits), 1e-2);
    exact.rewind(0);
    for (size_t i = 0; i < test.ids.size(); ++i)
      ASSERT_LT(difference(exact.feed({&test.ids[i], 1}), test.logits_at(i)), 5e-5) << i;
    exact.rewind(0);
    EXPECT_EQ(generate(exact, test.ids, {.max_tokens = std::ssize(test.greedy)}).ids, test.greedy);
  }
}

INSTANTIATE_TEST_SUITE_P(All, Forward, Forward::all(), Forward::name);

TEST(Session, AdjacentRotaryPairsGiveTheSameLogits) {
  Case test("llama");
  const Program program = lower(with_pairs(test.model, true));
  Session session(program, Precision::Exact, test.pool);
  EXPECT_LT(difference(all_logits(session, test.ids), test.logits), 2e-5);
}

TEST(Session, TiledHeadsGiveTheSameLogits) {
  Case test("qwen3_5");
  const Program program = lower(with_tiled_heads(test.model, true));
  Session session(program, Precision::Exact, test.pool);
  EXPECT_LT(difference(all_logits(session, test.ids), test.logits), 2e-5);
}

template <class Operation>
std::function<void(Program&)> in_each(void (*change)(Operation&)) {
  return [change](Program& program) {
    for (Step& step : program.steps) {
      if (auto* operation = std::get_if<Operation>(&step.operation)) change(*operation);
    }
  };
}

TEST(Controls, BreakingAnyMechanismMovesTheLogits) {
  const std::tuple<const char*, const char*, std::function<void(Program&)>> controls[] = {
      {"lfm3", "a window too wide by one", in_each<AttentionStep>([](auto& step) { step.window += step.window > 0; })},
      {"lfm3", "no gates", in_each<AttentionStep>([](auto& step) { step.head_gate.reset(); })},
      {"lfm3", "all pairs turn", [](Program& program) { program.settings.still_pairs = 0; }},
      {"lfm3", "one theta", [](Program& program) { program.settings.window_rope_theta = program.settings.rope_theta; }},
      {"lfm3", "no last post-norm", [](Program& program) { program.steps.back().post_norm.clear(); }},
      {"lfm3", "no oldest tap",
       in_each<ConvStep>([](auto& step) { std::fill_n(step.taps.begin(), step.out.rows, 0); })},
      {"qwen3_5", "no gates", [](Program& program) { program.settings.value_gates = false; }},
      {"qwen3_5", "all values turn", [](Program& program) { program.settings.unpaired_values = 0; }},
      {"qwen3_5", "heads in the other order",
       in_each<RecurrentStep>([](auto& step) { step.shape.heads_tiled = true; })},
      {"qwen3_5", "no delta rule", in_each<RecurrentStep>([](auto& step) { step.shape.delta_rule = false; })},
      {"qwen3_5", "keys of any length", in_each<RecurrentStep>([](auto& step) { step.key_gain.clear(); })},
      {"qwen3_5", "no decay", in_each<RecurrentStep>([](auto& step) { std::ranges::fill(step.decay, 0); })},
      {"qwen3_5_moe", "no shared expert", in_each<RoutedStep>([](auto& step) { step.shared.reset(); })},
      {"mamba2", "no decay", in_each<RecurrentStep>([](auto& step) { std::ranges::fill(step.decay, 0); })},
      {"mamba2", "no skip", in_each<RecurrentStep>([](auto& step) { step.skip.clear(); })},
      {"mamba2", "no bias on the taps", in_each<RecurrentStep>([](auto& step) { step.taps_bias.clear(); })},
      {"mamba2", "one norm for all groups", in_each<RecurrentStep>([](auto& step) { step.norm_size *= 2; })},
      {"nanochat", "the norm before the rotation", [](Program& program) { program.settings.qk_norm_last = false; }},
      {"slc2", "no norm on the embedding", [](Program& program) { program.embedding_norm.clear(); }},
      {"slc2", "no norm on the keys", in_each<AttentionStep>([](auto& step) { step.key_norm.clear(); })},
      {"slc2", "pairs turn as Llama's", [](Program& program) { program.settings.rope_reversed = false; }},
      {"slc2", "no cap", [](Program& program) { program.settings.logit_cap = 0; }},
      {"slc2", "silu for the activation", in_each<DenseStep>([](auto& step) { step.gate = step.up; })},
      {"slc2", "no oldest tap",
       in_each<ConvStep>([](auto& step) { std::fill_n(step.taps.begin(), step.out.rows, 0); })},
      {"slc2", "values and gates swapped",
       in_each<ConvStep>([](auto& step) { std::swap(step.in, step.outer->result); })},
      {"slc2_normed", "the outer product transposed",
       in_each<ConvStep>([](auto& step) { std::swap(step.outer->by_head, step.outer->within_head); })},
      {"slc2_normed", "no norm on the result", in_each<ConvStep>([](auto& step) { step.outer->norm.clear(); })}};
  for (const auto& [name, fault, change] : controls) {
    Case test(name);
    change(test.program);
    Session session(test.program, Precision::Exact, test.pool);
    EXPECT_GT(difference(all_logits(session, test.ids), test.logits), 2e-2) << name << ": " << fault;
  }
}

TEST(Controls, EvenTheRoundingOfTheRotationShows) {
  for (const auto field : {&Settings::rope_rounded, &Settings::qk_norm_last}) {
    Case test("slc2");
    test.program.settings.*field = false;
    Session session(test.program, Precision::Exact, test.pool);
    EXPECT_GT(difference(all_logits(session, test.ids), test.logits), 1e-4);
  }
}

class Forgetful : public ::testing::TestWithParam<const char*> {
 protected:
  Tokens long_prompt() const {
    Tokens ids;
    while (ids.size() < 1100) ids.append_range(test.ids);
    return ids;
  }

  Case test{GetParam()};
  Session session{test.program, Precision::Exact, test.pool};
};

TEST_P(Forgetful, RewindsExactlyAfterAPromptThatSkippedItsTail) {
  for (const int64_t end : {60, 64, 66}) {  // Around the end of a chunk and of a page.
    for (int64_t back = 1; back <= kRewindDepth; ++back) {
      session.rewind(0);
      session.feed(std::span(test.ids).first(end));
      session.rewind(end - back);
      ASSERT_EQ(session.tokens().size(), end - back);
      EXPECT_LT(difference(session.feed({&test.ids[end - back], 1}), test.logits_at(end - back)), 5e-5) << back;
    }
  }
}

TEST_P(Forgetful, RewindsToTheMarkOrElseToTheStart) {
  for (const auto& [wanted, reached] : {std::pair{45, 30}, {27, 27}, {10, 0}}) {
    session.rewind(0);
    session.feed(std::span(test.ids).first(30));
    for (int trip = 0; trip < 2; ++trip) {
      session.mark();
      session.feed(long_prompt());
      session.rewind(wanted);
      ASSERT_EQ(session.tokens().size(), reached);
    }
    EXPECT_LT(difference(session.feed({&test.ids[reached], 1}), test.logits_at(reached)), 5e-5) << wanted;
  }
}

TEST_P(Forgetful, ALongPromptInBatchesEqualsDecoding) {
  Session single(test.program, Precision::Exact, test.pool);
  std::span<const float> last;
  for (const TokenId& id : long_prompt()) last = single.feed({&id, 1});
  EXPECT_LT(difference(session.feed(long_prompt()), last), 5e-5);
}

TEST_P(Forgetful, BatchesOfAnySizeEqualThePassOverTheWholeText) {
  for (size_t size = 2; size < test.ids.size(); ++size) {
    session.rewind(0);
    std::vector<float> found;
    for (size_t at = 0; at < test.ids.size(); at += size)
      std::ranges::copy(all_logits(session, std::span(test.ids).subspan(at, std::min(size, test.ids.size() - at))),
                        std::back_inserter(found));
    ASSERT_LT(difference(found, test.logits), 5e-5) << size;
  }
}

TEST_P(Forgetful, RejectedDraftsLeaveNoTrace) {
  Session plain(test.program, Precision::Exact, test.pool);
  const Tokens ids = long_prompt();
  for (size_t i = 0; i < 150; i += 2) {
    std::vector<float> found = all_logits(session, Tokens{ids[i], ids[i + 1], 7, 8}), expected;
    session.rewind(static_cast<int64_t>(i + 2));
    for (const size_t at : {i, i + 1}) std::ranges::copy(plain.feed({&ids[at], 1}), std::back_inserter(expected));
    found.resize(expected.size());
    ASSERT_EQ(found, expected) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(All, Forgetful, ::testing::ValuesIn(testing::kForgetfulModels),
                         [](const auto& entry) { return entry.param; });

TEST(Session, RefusesWhatDoesNotFit) {
  Case test("llama");
  Session session(test.program, Precision::Fast, test.pool);
  EXPECT_TRUE(testing::refuses([&] { session.feed(Tokens{53}); }, {"token id 53", "53 rows"}));
  EXPECT_TRUE(testing::refuses([&] { session.feed(Tokens(2049, 1)); }, {"context of 2048"}));
  EXPECT_TRUE(testing::refuses([&] { session.feed(Tokens{}); }, {"no tokens"}));
  const Generation generation = generate(session, Tokens(2046, 1), {});
  EXPECT_EQ(generation.stop_reason, StopReason::ContextFull);
  EXPECT_EQ(generation.ids.size(), 3);
}

TEST(Backend, RunsALayerAtATimeAndShowsEachMatrixItsInputs) {
  Case test("lfm2_moe");
  std::vector<float> hidden(test.ids.size() * test.model.settings.hidden), logits(test.logits.size());
  const Program ends = lower(test.model, {.end_layer = 0});
  const auto outer = make_cpu_backend(ends, Precision::Exact, test.pool);
  outer->embed(test.ids, hidden);
  int64_t expert_rows = 0;
  for (int layer = 0; layer < 4; ++layer) {
    const Program part = lower(test.model, {layer, layer + 1, false, false});
    const auto backend = make_cpu_backend(part, Precision::Exact, test.pool);
    backend->observe_inputs([&](const Matrix& matrix, std::span<const float> rows) {
      if (matrix.columns == test.model.settings.expert_width) expert_rows += std::ssize(rows) / matrix.columns;
    });
    backend->run_steps(0, part.steps.size(), 0, hidden);
  }
  outer->compute_logits(hidden, logits);
  EXPECT_LT(difference(logits, test.logits), 2e-5);
  EXPECT_EQ(expert_rows, 3 * 2 * 75);  // Routed layers, experts for each token, tokens.
}

TEST(Generate, SpeculationChangesNoToken) {
  for (const char* name : {"tiny-lfm2", "run/lfm2_moe", "run/llama", "run/lfm3", "run/qwen3_5", "run/slc2"}) {
    const Program program = lower(describe_model(open_checkpoint(testing::data_path(name))));
    const Tokens prompt = {1, 40, 41, 42, 43, 44};
    ThreadPool pool(2);
    int64_t accepted = 0, rejected = 0;
    for (const double temperature : {0.0, 0.1, 0.5}) {
      Session session(program, Precision::Fast, pool);
      GenerateOptions options{.sampling = {.temperature = temperature, .seed = 7}, .max_tokens = 600};
      const Generation guessed = generate(session, prompt, options);
      session.rewind(0);
      options.speculate = false;
      EXPECT_EQ(guessed.ids, generate(session, prompt, options).ids) << name;
      accepted += guessed.accepted_drafts;
      rejected += guessed.drafts - guessed.accepted_drafts;
    }
    EXPECT_GT(accepted, 0) << name;
    EXPECT_GT(rejected, 0) << name;
  }
}

TEST(Generate, ASecondTurnReusesTheFirstAndStopsAtAStopToken) {
  Case test("lfm2");
  Session session(test.program, Precision::Exact, test.pool);
  generate(session, std::span(test.ids).first(40), {.max_tokens = 30});
  const Generation second = generate(session, test.ids, {.stop_ids = {test.greedy[0]}});
  EXPECT_EQ(second.reused_tokens, 40);
  EXPECT_EQ(second.ids, Tokens{test.greedy[0]});
  EXPECT_EQ(second.stop_reason, StopReason::StopToken);
}

}  // namespace
}  // namespace lfm
