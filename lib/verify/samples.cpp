#include "lib/verify/samples.h"

#include <algorithm>

#include "lib/run/generate.h"
#include "lib/run/reply.h"
#include "lib/text/chat.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

constexpr int64_t kAnswerTokens = 192, kThinkingTokens = 2048, kContinuationTokens = 40;
constexpr size_t kLoopTokens = 32;

struct Prompt {
  const char *question, *opening;
};
constexpr Prompt kPrompts[] = {
    {"What is the capital of France?", "The capital of France is"},
    {"In one sentence, why is the sky blue?", "The sky looks blue because"},
    {"Translate into French: The tea is very hot.", "Once upon a time, in a small village,"}};

Sample generate_sample(Session& session, const Tokenizer& tokenizer, const Prompt& prompt) {
  std::string text;
  const std::vector<ChatMessage> chat = {{"user", prompt.question}};
  const bool chats =
      Findings().attempt("template", [&] { text = render_chat(tokenizer.vocabulary(), chat); }) && !text.empty();
  Sample sample{.prompt = chats ? prompt.question : prompt.opening};

  Reply reply(text, chats);
  std::vector<TokenId> ids;
  int64_t thought = 0, answered = 0;
  GenerateOptions options{.stop_ids = tokenizer.vocabulary().stop_ids};
  options.on_token = [&](TokenId id) {
    ids.push_back(id);
    reply.add(tokenizer.piece(id, chats && ids.size() == 1));
    ++(reply.is_thinking() ? thought : answered);
    return !ends_in_loop(ids) && thought < kThinkingTokens && answered < (chats ? kAnswerTokens : kContinuationTokens);
  };
  const bool stopped =
      generate(session, chats ? tokenizer.encode_plain(text) : tokenizer.encode(sample.prompt), options).stop_reason ==
      StopReason::StopToken;
  if (stopped) reply.finish();  // Otherwise our own limit may have cut a character.
  sample.thinking = reply.thinking();
  sample.answer = reply.answer();
  if (ends_in_loop(ids)) {
    sample.problem = "loops";
  } else if (unicode::find_invalid(sample.thinking + sample.answer) != std::string::npos) {
    sample.problem = "is not valid UTF-8";
  } else if (chats && !stopped) {
    sample.problem = "does not stop";
  } else if (chats && sample.answer.empty()) {
    sample.problem = "is empty";
  }
  return sample;
}

}  // namespace

bool ends_in_loop(std::span<const TokenId> ids) {
  for (size_t period = 1; 3 * period <= ids.size(); ++period) {
    const size_t length = std::max(3 * period, kLoopTokens);
    if (length <= ids.size() && std::ranges::equal(ids.last(length - period), ids.last(length).first(length - period)))
      return true;
  }
  return false;
}

std::vector<Sample> generate_samples(const Program& program, const Tokenizer& tokenizer, Compute compute,
                                     const Progress& progress) {
  Session session(program, Precision::Standard, compute);
  std::vector<Sample> samples;
  for (const Prompt& prompt : kPrompts) {
    if (progress) progress("generating", samples.size(), std::size(kPrompts));
    samples.push_back(generate_sample(session, tokenizer, prompt));
  }
  return samples;
}

}  // namespace lfm
