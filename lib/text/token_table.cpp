#include "lib/text/token_table.h"

#include <fmt/core.h>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

const char* const kMend = "Mend the file or download it again";

/// Many tokenizers forget to mark their markers as special. llama.cpp's converter mends that by the same spellings.
bool looks_like_control(std::string_view text) {
  const auto between = [&](std::string_view open, std::string_view close) {
    return text.starts_with(open) && text.ends_with(close);
  };
  return between("<|", "|>") || between("<｜", "｜>") || between("<unused", ">") || text == "<pad>" ||
         text == "<mask>" || text == "<2mass>" || text == "[@BOS@]";
}

}  // namespace

std::string placeholder_token(int64_t id) { return fmt::format("[PAD{}]", id); }

void place_token(Vocabulary& vocabulary, int64_t id, std::string_view text, TokenType type) {
  if (id < 0 || id >= limits::kVocabularyTokens) {
    throw Error(vocabulary.where, fmt::format("the token \"{}\" has the impossible id {}", text, id), kMend);
  }
  if (id >= std::ssize(vocabulary.tokens)) {
    vocabulary.tokens.resize(id + 1);
    vocabulary.types.resize(id + 1, TokenType::kUnused);
  }
  if (vocabulary.types[id] != TokenType::kUnused && vocabulary.tokens[id] != text) {
    throw Error(vocabulary.where,
                fmt::format(R"(the tokens "{}" and "{}" share the id {})", vocabulary.tokens[id], text, id), kMend);
  }
  vocabulary.tokens[id] = text;
  vocabulary.types[id] = type;
}

void name_placeholders(Vocabulary& vocabulary, size_t from) {
  for (size_t id = from; id < vocabulary.tokens.size(); ++id) {
    if (vocabulary.types[id] == TokenType::kUnused) vocabulary.tokens[id] = placeholder_token(static_cast<int64_t>(id));
  }
}

void add_token(Vocabulary& vocabulary, int64_t id, std::string_view text, bool special, const AddedTokenRules& rules) {
  const size_t before = vocabulary.tokens.size();
  place_token(vocabulary, id, text,
              special || looks_like_control(text) ? TokenType::kControl : TokenType::kUserDefined);
  name_placeholders(vocabulary, before);
  vocabulary.added_rules.erase(static_cast<TokenId>(id));  // Of a token that is listed twice, the last entry counts.
  if (rules != AddedTokenRules()) vocabulary.added_rules[static_cast<TokenId>(id)] = rules;
}

}  // namespace lfm
