#include "lib/verify/scores.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/run/cpu/rows.h"
#include "lib/run/sampler.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// Positions whose logits are in memory at once.
constexpr int64_t kRows = 128;

struct Softmax {
  explicit Softmax(std::span<const float> logits) : best(argmax(logits)), weights(logits.begin(), logits.end()) {
    cpu::exponentiate(weights.data(), std::ssize(weights));
    sum = std::accumulate(weights.begin(), weights.end(), 0.0);  // A float sum would hide a KL below 1e-5.
    log_sum = logits[best] + std::log(sum);
  }

  TokenId best;
  std::vector<float> weights;
  double sum, log_sum;
};

void score_against(std::span<const float> right, std::span<const float> found, const Softmax& file, TokenId target,
                   Score& score) {
  const Softmax source(right);
  double gap = 0;
  for (size_t i = 0; i < right.size(); ++i) gap += double{source.weights[i]} * (right[i] - found[i]);
  score.kl = gap / source.sum - source.log_sum + file.log_sum;
  score.source_loss = source.log_sum - right[target];
  score.regret = right[source.best] - right[file.best];
  score.agrees = source.best == file.best;
}

void score_against(const TopTokens& top, int64_t position, std::span<const float> found, const Softmax& file,
                   Score& score) {
  const TokenId* ids = &top.ids[position * top.width];
  const float* logs = &top.log_probabilities[position * top.width];
  double source_rest = 1, file_rest = 1;
  for (int64_t i = 0; i < top.width; ++i) {
    const double file_log = found[ids[i]] - file.log_sum, probability = std::exp(double{logs[i]});
    score.kl += probability * (logs[i] - file_log);
    source_rest -= probability;
    file_rest -= std::exp(file_log);
  }
  constexpr double kRounding = 1e-6;
  if (source_rest > kRounding) score.kl += source_rest * std::log(source_rest / std::max(file_rest, kRounding));
  score.source_loss = top.losses[position];
  score.regret = logs[0] - logs[std::find(ids, ids + top.width - 1, file.best) - ids];
  score.agrees = ids[0] == file.best;
}

double mean_of(std::span<const Score> scores, double Score::* field) {
  double sum = 0;
  for (const Score& score : scores) sum += score.*field;
  return sum / static_cast<double>(scores.size());
}

/// Neighbouring positions are alike, so the standard error comes from the means of runs of them.
double standard_error(std::span<const Score> scores, double mean) {
  const size_t count = scores.size(), runs = std::min(count, std::max<size_t>(count / 32, 8));
  double squares = 0;
  for (size_t i = 0; i < runs; ++i) {
    const size_t first = count * i / runs;
    squares += std::pow(mean_of(scores.subspan(first, count * (i + 1) / runs - first), &Score::kl) - mean, 2);
  }
  return runs > 1 ? std::sqrt(squares / static_cast<double>(runs * (runs - 1))) : 0;
}

}  // namespace

TopTokens top_tokens(const Pass& source, std::span<const TokenId> targets, int64_t width, ThreadPool& pool) {
  const int64_t vocabulary = source.vocabulary(), positions = std::ssize(targets);
  width = std::min(width, vocabulary);
  TopTokens top{width, std::vector<TokenId>(positions * width), std::vector<float>(positions * width),
                std::vector<float>(positions)};
  for (int64_t first = 0; first < positions; first += kRows) {
    const int64_t count = std::min(kRows, positions - first);
    const std::vector<float> logits = source.logits(first, count);
    pool.for_each(count, [&](int64_t i, int /*thread*/) {
      const std::span<const float> row = std::span(logits).subspan(i * vocabulary, vocabulary);
      const double log_sum = Softmax(row).log_sum;
      std::vector<TokenId> order(vocabulary);
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + width, order.end(),
                        [&](TokenId a, TokenId b) { return row[a] > row[b] || (row[a] == row[b] && a < b); });
      for (int64_t rank = 0; rank < width; ++rank) {
        top.ids[(first + i) * width + rank] = order[rank];
        top.log_probabilities[(first + i) * width + rank] = static_cast<float>(row[order[rank]] - log_sum);
      }
      top.losses[first + i] = static_cast<float>(log_sum - row[targets[first + i]]);
    });
  }
  return top;
}

std::vector<Score> Scorer::score(int64_t first, int64_t count, std::span<const float> logits, ThreadPool& pool) const {
  const int64_t vocabulary = std::ssize(logits) / count;
  const std::vector<float> right = source != nullptr ? source->logits(first, count) : std::vector<float>();
  std::vector<Score> scores(count);
  pool.for_each(count, [&](int64_t i, int /*thread*/) {
    const std::span<const float> found = logits.subspan(i * vocabulary, vocabulary);
    Score& score = scores[i];
    score.loss = HUGE_VAL;
    if (!std::isfinite(max_magnitude(found))) return;
    const Softmax file(found);
    score.loss = file.log_sum - found[targets[first + i]];
    if (source != nullptr) {
      score_against(std::span(right).subspan(i * vocabulary, vocabulary), found, file, targets[first + i], score);
    } else if (top != nullptr) {
      score_against(*top, first + i, found, file, score);
    }
    score.kl = std::max(score.kl, 0.0);
  });
  return scores;
}

std::vector<Score> Scorer::score(const Pass& pass, ThreadPool& pool, const Progress& progress) const {
  std::vector<Score> scores;
  for (int64_t first = 0; first < std::ssize(targets); first += kRows) {
    if (progress) progress("comparing logits", first, targets.size());
    const int64_t count = std::min(kRows, std::ssize(targets) - first);
    const std::vector<Score> some = score(first, count, pass.logits(first, count), pool);
    scores.append_range(some);
  }
  return scores;
}

double perplexity_of(std::span<const Score> scores, double Score::* loss) { return std::exp(mean_of(scores, loss)); }

Divergence divergence_of(std::span<const Score> scores) {
  std::vector<double> sorted;
  for (const Score& score : scores) sorted.push_back(score.kl);
  std::ranges::sort(sorted);
  const auto count = static_cast<double>(scores.size());
  const auto quantile = [&](double share) {
    const double rank = std::clamp(share, 0.0, 1.0) * (count - 1);
    return std::lerp(sorted[std::floor(rank)], sorted[std::ceil(rank)], rank - std::floor(rank));
  };
  // The rank of a quantile is binomial, and one standard deviation of it to each side gives the value's.
  const double spread = std::sqrt(0.99 * 0.01 / count), mean = mean_of(scores, &Score::kl);
  return {.kl_mean = mean,
          .kl_mean_error = standard_error(scores, mean),
          .kl_median = quantile(0.5),
          .kl_p99 = quantile(0.99),
          .kl_p99_error = (quantile(0.99 + spread) - quantile(0.99 - spread)) / 2,
          .top1_agreement = static_cast<double>(std::ranges::count(scores, true, &Score::agrees)) / count,
          .source_perplexity = perplexity_of(scores, &Score::source_loss)};
}

}  // namespace lfm
