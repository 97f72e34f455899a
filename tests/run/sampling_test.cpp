// The parts of generation that need no model.
#include <cmath>
#include <set>

#include "lib/run/drafter.h"
#include "lib/run/reply.h"
#include "lib/run/sampler.h"
#include "lib/support/thread_pool.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using Tokens = std::vector<TokenId>;

/// Draws from the probabilities 0.1, 0.4, 0.2 and 0.3.
void expect_shares(const Sampling& settings, const std::vector<double>& weights) {
  const std::vector<float> logits = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  constexpr int kDraws = 20000;
  Sampler sampler(settings);
  std::vector<double> shares(4);
  for (int i = 0; i < kDraws; ++i) shares[sampler.pick(logits, {})] += 1.0 / kDraws;
  const double total = weights[0] + weights[1] + weights[2] + weights[3];
  for (size_t i = 0; i < 4; ++i) EXPECT_NEAR(shares[i], weights[i] / total, weights[i] == 0 ? 0 : 0.015) << i;
}

TEST(Sampler, DrawsInProportion) {
  expect_shares({}, {0, 1, 0, 0});
  expect_shares({.temperature = 1}, {1, 4, 2, 3});
  expect_shares({.temperature = 0.5}, {1, 16, 4, 9});
  expect_shares({.temperature = 1, .top_k = 2}, {0, 4, 0, 3});
  expect_shares({.temperature = 1, .top_p = 0.75}, {0, 4, 2, 3});
  expect_shares({.temperature = 1, .top_p = 0}, {0, 1, 0, 0});
  expect_shares({.temperature = 1, .min_p = 0.6}, {0, 4, 0, 3});
}

TEST(Sampler, FindsTheLikeliestAnywhereInALongRow) {
  for (TokenId best = 0; best < 203; ++best) {
    std::vector<float> logits(203);
    for (size_t id = 0; id < logits.size(); ++id) logits[id] = std::sin(static_cast<float>(id));
    const TokenId second = (best + 70) % 203;
    logits[best] = 1.2F;
    logits[second] = 1.1F;
    EXPECT_EQ(argmax(logits), best);
    Sampler sampler({.temperature = 5, .top_k = 2});
    std::set<TokenId> drawn;
    for (int i = 0; i < 40; ++i) drawn.insert(sampler.pick(logits, {}));
    EXPECT_EQ(drawn, (std::set{best, second}));
  }
}

TEST(Sampler, PenalizesEachSeenTokenOnce) {
  Sampler sampler({.repetition_penalty = 2});
  EXPECT_EQ(sampler.pick(std::vector{3.0F, 2.0F}, Tokens{0}), 1);
  EXPECT_EQ(sampler.pick(std::vector{3.0F, 1.0F}, Tokens{0, 0, 0}), 0);
  EXPECT_EQ(sampler.pick(std::vector{-2.0F, -3.0F}, Tokens{0}), 1);
}

TEST(Drafter, ProposesWhatFollowedAndGivesUpWhenWrong) {
  EXPECT_EQ(Drafter(0.1).draft(Tokens{1, 2, 3, 4, 5, 9, 1, 2, 3}, 2), (Tokens{4, 5}));
  EXPECT_EQ(Drafter(0.1).draft(Tokens{7, 7, 7, 7}, 3), (Tokens{7, 7, 7}));
  EXPECT_EQ(Drafter(0.1).draft(Tokens{1, 2, 3, 4, 5}, 3), Tokens{});
  Drafter drafter(0.35);
  Tokens context = {1, 2, 3, 10, 1, 2, 3};
  EXPECT_EQ(drafter.draft(context, 3), Tokens{10});
  for (TokenId other = 11; other < 16; ++other) context.insert(context.end(), {other, 1, 2, 3});
  EXPECT_EQ(drafter.draft(context, 3), Tokens{});
}

TEST(Reply, NeverSplitsACharacter) {
  std::vector<std::string> shown;
  Reply reply("", false, [&](std::string_view text, bool) { shown.emplace_back(text); });
  for (const char byte : std::string("a東🙂é")) reply.add({&byte, 1});
  EXPECT_EQ(shown, (std::vector<std::string>{"a", "東", "🙂", "é"}));
}

TEST(Reply, TellsThinkingFromTheAnswer) {
  const auto parts = [](std::string_view prompt, std::string_view text) {
    Reply reply(prompt, true);
    for (const char byte : text) reply.add({&byte, 1});
    reply.finish();
    return reply.thinking() + "|" + reply.answer();
  };
  EXPECT_EQ(parts("assistant\n", "<think>a < b</think>\n\nYes."), "a < b|Yes.");
  EXPECT_EQ(parts("assistant\n<think>\n", "so</think>No."), "so|No.");
  EXPECT_EQ(parts("assistant\n<think>", "cut off </th"), "cut off </th|");
  EXPECT_EQ(parts("assistant\n", "<th> and <think> are tags"), "|<th> and <think> are tags");
}

TEST(ThreadPool, RunsEveryTaskOnceAndSurvivesAFailure) {
  ThreadPool pool(5);
  const auto failing = [](int64_t task, int) {
    if (task == 17) throw std::runtime_error("task 17");
  };
  EXPECT_THROW(pool.for_each(100, failing), std::runtime_error);
  std::vector<int> runs(40);
  for (int job = 0; job < 4100; ++job) pool.for_each(job % 41, [&](int64_t task, int) { ++runs[task]; });
  for (int task = 0; task < 40; ++task) EXPECT_EQ(runs[task], 100 * (40 - task));
}

}  // namespace
}  // namespace lfm
