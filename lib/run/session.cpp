#include "lib/run/session.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "lib/support/batches.h"

namespace lfm {
namespace {

constexpr int64_t kLogitsBytes = 32 << 20;

}  // namespace

Session::Session(std::unique_ptr<Backend> backend) : program_(backend->program()), backend_(std::move(backend)) {}

std::vector<TokenId> Session::add_embeddings(std::span<const float> rows, TokenId stand_in) {
  std::vector<TokenId> ids(rows.size() / program_.settings.hidden);
  std::iota(ids.begin(), ids.end(), static_cast<TokenId>(program_.settings.vocabulary + std::ssize(stand_ins_)));
  added_rows_.append_range(rows);
  stand_ins_.insert(stand_ins_.end(), ids.size(), stand_in);
  return ids;
}

TokenId Session::in_vocabulary(TokenId token) const {
  const int64_t added = token - program_.settings.vocabulary;
  return added >= 0 && added < std::ssize(stand_ins_) ? stand_ins_[added] : token;
}

std::span<float> Session::embed(std::span<const TokenId> batch) {
  const Settings& settings = program_.settings;
  const int64_t count = std::ssize(batch);
  const std::span<float> hidden = backend_->inputs(count);
  for (int64_t i = 0; i < count; ++i) {
    const std::span<float> row = hidden.subspan(i * settings.hidden, settings.hidden);
    if (batch[i] < settings.vocabulary) {
      backend_->embed(batch.subspan(i, 1), row);
    } else {
      std::copy_n(&added_rows_[(batch[i] - settings.vocabulary) * settings.hidden], row.size(), row.begin());
    }
  }
  return hidden;
}

void Session::append(std::span<const TokenId> batch) {
  tokens_.append_range(batch);
  earliest_ = std::max(earliest_, std::ssize(tokens_) - kRewindDepth);
}

std::span<const float> Session::predict(std::span<const TokenId> batch, int64_t wanted) {
  const std::span<const float> logits = backend_->predict(std::ssize(tokens_), embed(batch), wanted);
  append(batch);
  return logits;
}

template <class Visit>
void Session::for_each_batch(std::span<const TokenId> tokens, const Progress& progress, const Visit& visit) {
  const Settings& settings = program_.settings;
  const int64_t count = std::ssize(tokens);
  if (count == 0) throw Error(program_.where, "the prompt has no tokens", "Give some text");
  if (std::ssize(tokens_) + count > settings.context) {
    throw Error(program_.where,
                fmt::format("{} tokens do not fit the model's context of {}", tokens_.size() + count, settings.context),
                "Use a shorter text");
  }
  for (const TokenId token : tokens) {
    if (token >= 0 && in_vocabulary(token) < settings.vocabulary) continue;
    throw Error(program_.where, fmt::format("token id {} is past the embedding's {} rows", token, settings.vocabulary),
                "Use the tokenizer that belongs to these weights");
  }
  in_even_batches(count, backend_->batch_tokens(), [&](int64_t first, int64_t size) {
    if (progress) progress("reading the prompt", first, count);
    visit(first, tokens.subspan(first, size));
  });
}

std::span<const float> Session::feed(std::span<const TokenId> tokens, const Progress& progress) {
  std::span<const float> logits;
  for_each_batch(tokens, progress, [&](int64_t first, std::span<const TokenId> batch) {
    logits = predict(batch, first + batch.size() == tokens.size() ? 1 : 0);
  });
  return logits;
}

void Session::feed_all(std::span<const TokenId> tokens, const LogitsSink& sink, const Progress& progress) {
  const int64_t width = program_.settings.hidden, vocabulary = program_.settings.vocabulary;
  const int64_t step = std::max<int64_t>(kLogitsBytes / (vocabulary * sizeof(float)), kStableBatch);
  for_each_batch(tokens, progress, [&](int64_t first, std::span<const TokenId> batch) {
    if (std::ssize(batch) <= step) return sink(first, predict(batch, std::ssize(batch)));
    const std::span<float> hidden = embed(batch);
    backend_->run_steps(0, program_.steps.size(), std::ssize(tokens_), hidden);
    append(batch);
    for (int64_t row = 0; row < std::ssize(batch); row += step) {
      const int64_t rows = std::min(step, std::ssize(batch) - row);
      logits_.resize(rows * vocabulary);
      backend_->compute_logits(hidden.subspan(row * width, rows * width), logits_);
      sink(first + row, logits_);
    }
  });
}

void Session::mark() {
  backend_->save_state();
  marked_ = {earliest_, std::ssize(tokens_)};
}

void Session::rewind(int64_t count) {
  count = std::min(count, std::ssize(tokens_));
  const Settings& settings = program_.settings;
  if ((settings.has_convolution() || settings.has_recurrence() || settings.has_window()) && count < earliest_) {
    count = count < marked_.earliest ? 0 : std::min(count, marked_.latest);
    if (count > 0) backend_->restore_state();
    earliest_ = count > 0 ? marked_.earliest : 0;
  }
  marked_.latest = std::min(marked_.latest, count);
  if (marked_.latest < marked_.earliest) marked_ = {};
  tokens_.resize(count);
}

}  // namespace lfm
