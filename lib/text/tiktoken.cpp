#include "lib/text/tiktoken.h"

#include <algorithm>
#include <numeric>

#include "formats/error.h"
#include "formats/pickle.h"
#include "lib/text/bpe.h"
#include "lib/text/ranks.h"
#include "lib/text/token_table.h"

namespace lfm {
namespace {

using Kind = Pickle::Kind;

/// nanochat has no system turn, and puts that text before the first message.
constexpr std::string_view kNanochatTemplate =
    "{{ bos_token }}{% set system = messages and messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if system else messages) %}"
    "{% if message.role != ('user' if loop.index0 is even else 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns') }}{% endif %}"
    "<|{{ message.role }}_start|>{% if system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ message.content }}<|{{ message.role }}_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant_start|>{% endif %}";

void add_nanochat_settings(Vocabulary& vocabulary) {
  const auto id_of = [&](std::string_view token) -> std::optional<TokenId> {
    const auto found = std::ranges::find(vocabulary.tokens, token);
    if (found == vocabulary.tokens.end()) return std::nullopt;
    return static_cast<TokenId>(found - vocabulary.tokens.begin());
  };
  vocabulary.bos = id_of("<|bos|>");
  vocabulary.eos = id_of("<|assistant_end|>");
  for (const auto id : {vocabulary.eos, vocabulary.bos}) {
    if (id) vocabulary.stop_ids.push_back(*id);
  }
  if (vocabulary.bos && vocabulary.eos && id_of("<|user_start|>") && id_of("<|user_end|>") &&
      id_of("<|assistant_start|>"))
    vocabulary.chat_template = kNanochatTemplate;
}

}  // namespace

Vocabulary parse_tiktoken_pickle(std::string content, const std::string& where) {
  const Pickle pickle(std::move(content), where,
                      [](std::string_view name) { return name == "tiktoken.core.Encoding"; });
  const auto field = [&](std::string_view key, Kind kind) -> const Pickle::Value& {
    const Pickle::Value* value = pickle.root().state != nullptr ? pickle.root().state->find(key) : nullptr;
    if (value == nullptr) {
      throw Error(where, "the pickle is not a tiktoken Encoding with its " + std::string(key),
                  "Use the tokenizer.pkl that was saved with the model");
    }
    return pickle.expect(*value, kind);
  };
  Vocabulary vocabulary{.split = {std::string(field("pat_str", Kind::Text).text)},
                        .ignore_merges = true,
                        .added_only_in_chats = true,
                        .where = where};
  const auto& ranks = field("mergeable_ranks", Kind::Dict).items;
  std::string spelt;
  for (size_t i = 0; i < ranks.size(); i += 2) {
    spell_bytes(pickle.expect(*ranks[i], Kind::Binary).text, spelt);
    place_token(vocabulary, pickle.expect(*ranks[i + 1], Kind::Integer).integer, spelt, TokenType::kNormal);
  }
  name_placeholders(vocabulary, 0);
  const auto& special = field("special_tokens", Kind::Dict).items;
  for (size_t i = 0; i < special.size(); i += 2) {
    add_token(vocabulary, pickle.expect(*special[i + 1], Kind::Integer).integer,
              pickle.expect(*special[i], Kind::Text).text, true, {});
  }
  std::vector<float> scores(vocabulary.tokens.size());
  std::iota(scores.rbegin(), scores.rend(), 0.0F);
  set_merges_from_scores(scores, vocabulary);
  add_nanochat_settings(vocabulary);
  return vocabulary;
}

}  // namespace lfm
