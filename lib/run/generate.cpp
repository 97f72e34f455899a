#include "lib/run/generate.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "lib/run/drafter.h"
#include "quant/codec.h"

namespace lfm {
namespace {

class Stopwatch {
 public:
  /// The seconds since the last call.
  double lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

/// Feeds what the session lacks of `prompt`, and returns the logits after it.
std::vector<float> prefill(Session& session, std::span<const TokenId> prompt, const GenerateOptions& options,
                           Generation& result) {
  const int64_t shared = std::ranges::mismatch(prompt, session.tokens()).in1 - prompt.begin();
  session.rewind(options.on_prompt_logits ? 0 : std::clamp<int64_t>(std::ssize(prompt) - 1, 0, shared));
  result.reused_tokens = std::ssize(session.tokens());
  std::span<const float> last;
  if (options.on_prompt_logits) {
    session.feed_all(
        prompt,
        [&](int64_t first, std::span<const float> rows) {
          options.on_prompt_logits(first, rows);
          last = rows.last(session.program().settings.vocabulary);
        },
        options.progress);
  } else {
    last = session.feed(prompt.subspan(result.reused_tokens), options.progress);
  }
  session.mark();
  return {last.begin(), last.end()};
}

}  // namespace

const char* to_string(StopReason reason) {
  constexpr const char* kNames[] = {"eos", "length", "context", "interrupted"};
  return kNames[std::to_underlying(reason)];
}

Generation generate(Session& session, std::span<const TokenId> prompt, const GenerateOptions& options) {
  const Program& program = session.program();
  const Settings& settings = program.settings;
  Generation result;
  Stopwatch stopwatch;
  const std::vector<float> first_logits = prefill(session, prompt, options, result);
  result.prefill_seconds = stopwatch.lap();

  std::vector<TokenId> context(prompt.begin(), prompt.end());
  for (TokenId& token : context) token = session.in_vocabulary(token);
  Sampler sampler(options.sampling);
  bool done = options.max_tokens == 0;
  const auto emit = [&](std::span<const float> logits) {
    if (!std::isfinite(max_magnitude(logits))) {
      throw Error(program.where, "the model computes logits that are not finite",
                  "Look for damaged weights with `lfmtool check --values`");
    }
    const TokenId token = sampler.pick(logits, context);
    context.push_back(token);
    result.ids.push_back(token);
    done = true;
    if (std::ranges::contains(options.stop_ids, token)) {
      result.stop_reason = StopReason::StopToken;
    } else if (options.on_token && !options.on_token(token)) {
      result.stop_reason = StopReason::Interrupted;
    } else if (std::ssize(result.ids) >= options.max_tokens) {
      result.stop_reason = StopReason::Length;
    } else if (std::ssize(context) > settings.context) {
      result.stop_reason = StopReason::ContextFull;
    } else {
      done = false;
    }
  };
  if (!done) emit(first_logits);

  // In a mixture, a further token brings experts of its own to read, so it costs most of a pass.
  Drafter drafter(settings.has(FeedForward::Routed) ? 0.7 : 0.35);
  while (!done) {
    const int64_t room = std::min(
        {kStableBatch - 1, settings.context - std::ssize(context), options.max_tokens - std::ssize(result.ids) - 1});
    std::vector<TokenId> batch = options.speculate ? drafter.draft(context, room) : std::vector<TokenId>();
    result.drafts += std::ssize(batch);
    batch.insert(batch.begin(), context.back());
    ++result.passes;
    session.feed_all(batch, [&](int64_t /*first*/, std::span<const float> rows) {
      for (size_t i = 0; i < batch.size() && !done && batch[i] == context.back(); ++i) {
        result.accepted_drafts += i > 0 ? 1 : 0;
        emit(rows.subspan(i * settings.vocabulary, settings.vocabulary));
      }
    });
    session.rewind(std::ssize(context) - 1);
  }
  result.decode_seconds = stopwatch.lap();
  return result;
}

}  // namespace lfm
