#include "lib/text/ranks.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "formats/error.h"
#include "formats/limits.h"
#include "lib/text/bpe.h"
#include "lib/text/sentence_piece.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

bool is_spaces(std::string_view token) { return unmark_spaces(token).find_first_not_of(' ') == std::string::npos; }

/// What merges make of a token's own text. Wherever the token arises, it does so by the last of these merges, so the
/// other merges that would yield it never apply.
struct Building {
  TokenId id;
  size_t parts;
  std::optional<uint32_t> last_rank;

  bool merged() const { return parts == 1 && last_rank; }
};

std::vector<Building> build_each_token(const Vocabulary& vocabulary) {
  const Bpe bpe(vocabulary);
  Bpe::Scratch scratch;
  std::vector<Building> buildings;
  std::vector<TokenId> parts;
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string& token = vocabulary.tokens[id];
    // An added token is found before any merging, unless spaces are needed to spell it.
    const bool needs_spaces = is_added(vocabulary.types[id]) && token.contains(kSpaceMark);
    if (vocabulary.types[id] != TokenType::kNormal && !needs_spaces) continue;
    parts.clear();
    const std::optional<uint32_t> last_rank = bpe.merge(token, scratch, parts);
    buildings.push_back({id, parts.size(), last_rank});
  }
  return buildings;
}

}  // namespace

void set_merges_from_scores(std::span<const float> scores, Vocabulary& vocabulary) {
  std::vector<TokenId> ids;
  std::unordered_set<std::string_view> known(vocabulary.tokens.size());
  uint64_t work = 0;
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.types[id] != TokenType::kNormal) continue;
    const std::string& token = vocabulary.tokens[id];
    ids.push_back(id);
    known.insert(token);
    work += token.size() * token.size();
    if (work > limits::kDerivedMergeBytes)
      throw Error(vocabulary.where, "the tokens are longer than any real model's",
                  "Use the model's original tokenizer");
  }
  const bool unscored = std::ranges::all_of(ids, [&](TokenId id) { return scores[id] == scores[ids.front()]; });
  if (unscored) {
    vocabulary.notes.emplace_back(
        "all tokens have the same score, so llama.cpp cuts words wrongly; lfmtool merges in the order of the ids");
  }

  struct Merge {
    float score;
    size_t left, right;
    TokenId id;
  };
  std::vector<Merge> merges;
  for (const TokenId id : ids) {
    const std::string_view token = vocabulary.tokens[id];
    // A merge is written with a space between its halves, and no text reaches the merges with one.
    if (token.empty() || token.contains(' ')) continue;
    // Llama and Mistral join runs of spaces last.
    const float score = !unscored ? scores[id] : -static_cast<float>(is_spaces(token) ? scores.size() : id);
    for (size_t cut = unicode::first(token).bytes; cut < token.size(); cut += unicode::first(token.substr(cut)).bytes) {
      if (known.contains(token.substr(0, cut)) && known.contains(token.substr(cut)))
        merges.push_back({score, cut, token.size() - cut, id});
    }
  }
  // Among equal scores the leftmost pair is joined, which in a run of spaces is the one with the longest left half.
  std::ranges::stable_sort(merges, std::greater(), [](const Merge& m) { return std::tuple(m.score, m.left, m.right); });
  vocabulary.merges.clear();
  vocabulary.merges.reserve(merges.size());
  for (const Merge& merge : merges) vocabulary.merges.emplace_back(vocabulary.tokens[merge.id]).insert(merge.left, " ");
}

std::vector<float> scores_from_merges(const Vocabulary& vocabulary) {
  std::vector<float> scores(vocabulary.tokens.size());
  for (const Building& building : build_each_token(vocabulary)) {
    const std::string& token = vocabulary.tokens[building.id];
    const bool spans_words = !vocabulary.split.empty() && token.find(kSpaceMark, 1) != std::string::npos;
    const bool added = is_added(vocabulary.types[building.id]);
    if (building.merged() ? spans_words || added : building.parts == 2 && !added) {
      throw Error(vocabulary.where,
                  fmt::format("a GGUF's scores cannot say when the tokenizer's merges build the token \"{}\"", token),
                  "Keep this model as safetensors, or give it the tokenizer of its base model");
    }
    scores[building.id] = -static_cast<float>(building.merged() ? *building.last_rank : vocabulary.merges.size());
  }
  return scores;
}

std::vector<std::string> comparable_merges(const Vocabulary& vocabulary) {
  if (!vocabulary.is_sentence_piece()) return vocabulary.merges;
  std::vector<uint32_t> ranks;
  for (const Building& building : build_each_token(vocabulary)) {
    // Runs of spaces share one score, and each version of transformers has put their merges in another order.
    if (building.merged() && !is_spaces(vocabulary.tokens[building.id])) ranks.push_back(*building.last_rank);
  }
  std::ranges::sort(ranks);
  std::vector<std::string> merges;
  merges.reserve(ranks.size());
  for (const uint32_t rank : ranks) merges.push_back(vocabulary.merges[rank]);
  return merges;
}

}  // namespace lfm
