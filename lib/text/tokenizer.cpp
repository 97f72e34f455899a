#include "lib/text/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "formats/error.h"
#include "lib/text/added_tokens.h"
#include "lib/text/bpe.h"
#include "lib/text/sentence_piece.h"
#include "lib/text/splitter.h"
#include "lib/text/unicode.h"

namespace lfm {

struct Tokenizer::Tables {
  explicit Tables(Vocabulary source) : vocabulary(std::move(source)) {}

  /// Ids past the vocabulary are placeholders.
  TokenType type(TokenId id) const {
    return id >= 0 && id < std::ssize(vocabulary.types) ? vocabulary.types[id] : TokenType::kUnused;
  }

  Vocabulary vocabulary;
  Bpe bpe{vocabulary};
  Splitter splitter{vocabulary.split, vocabulary.where};
  AddedTokens raw_tokens{vocabulary, false};
  AddedTokens normalized_tokens{vocabulary, true};
};

Tokenizer::Tokenizer(Vocabulary vocabulary) {
  const std::string fix = "Convert the model again from its original files";
  if (vocabulary.types.size() != vocabulary.tokens.size()) {
    throw Error(
        vocabulary.where,
        fmt::format("there are {} tokens but {} token types", vocabulary.tokens.size(), vocabulary.types.size()), fix);
  }
  if ((vocabulary.add_bos && !vocabulary.bos) || (vocabulary.add_eos && !vocabulary.eos)) {
    throw Error(vocabulary.where, "the tokenizer asks to add a BOS or EOS token but names none", fix);
  }
  tables_ = std::make_shared<const Tables>(std::move(vocabulary));
}

const Vocabulary& Tokenizer::vocabulary() const { return tables_->vocabulary; }

std::vector<TokenId> Tokenizer::encode(std::string_view text) const {
  std::vector<TokenId> ids = encode_text(text, !vocabulary().added_only_in_chats);
  if (vocabulary().add_bos) ids.insert(ids.begin(), *vocabulary().bos);
  if (vocabulary().add_eos) ids.push_back(*vocabulary().eos);
  return ids;
}

std::vector<TokenId> Tokenizer::encode_plain(std::string_view text) const { return encode_text(text, true); }

std::vector<TokenId> Tokenizer::encode_text(std::string_view text, bool find_added) const {
  if (const size_t at = unicode::find_invalid(text); at != std::string_view::npos) {
    throw Error("input text", fmt::format("byte {:#04x} at offset {} is not UTF-8", static_cast<uint8_t>(text[at]), at),
                "Save the text as UTF-8");
  }
  std::vector<TokenId> ids;
  Bpe::Scratch scratch;
  const Splitter::Visitor encode_piece = [&](std::string_view piece) {
    if (piece.size() >= std::numeric_limits<int32_t>::max()) {
      throw Error("input text", "one word is longer than 2 GiB", "Tokenize it in parts");
    }
    tables_->bpe.encode(piece, scratch, ids);
  };
  const Spelling spelling = vocabulary().spelling;
  const Splitter::Visitor split = [&](std::string_view gap) {
    if (!is_metaspace(spelling)) return tables_->splitter.split(gap, encode_piece);
    const bool prefixed =
        spelling == Spelling::kMetaspaceAlways || (spelling == Spelling::kMetaspaceFirst && ids.empty());
    const bool has_space = gap.starts_with(' ') || gap.starts_with(kSpaceMark);
    tables_->splitter.split(mark_spaces(gap, prefixed && !has_space), encode_piece);
  };
  const Splitter::Visitor normalize = [&](std::string_view gap) {
    const std::optional<std::string> changed = normalized(vocabulary(), gap);
    if (changed) gap = *changed;
    find_added ? tables_->normalized_tokens.encode(gap, ids, split) : split(gap);
  };
  find_added ? tables_->raw_tokens.encode(text, ids, normalize) : normalize(text);
  return ids;
}

std::string Tokenizer::piece(TokenId id, bool opens) const {
  const TokenType type = tables_->type(id);
  if (type == TokenType::kUnused) return {};
  const std::string& token = vocabulary().tokens[id];
  if (!vocabulary().is_sentence_piece()) return is_added(type) ? token : bytes_of_token(token);
  const std::optional<char> byte = byte_named(token);
  std::string text = byte ? std::string(1, *byte) : unmark_spaces(token);
  if (opens && adds_space(vocabulary().spelling) && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

std::string Tokenizer::decode(std::span<const TokenId> ids) const {
  std::string text;
  for (size_t i = 0; i < ids.size(); ++i) text += piece(ids[i], i == 0);
  return text;
}

bool Tokenizer::is_stop(TokenId id) const { return std::ranges::contains(vocabulary().stop_ids, id); }

bool Tokenizer::is_control(TokenId id) const { return tables_->type(id) == TokenType::kControl; }

bool Tokenizer::depends_on_ignore_merges() const {
  Bpe::Scratch scratch;
  std::vector<TokenId> merged;
  for (TokenId id = 0; id < std::ssize(vocabulary().tokens); ++id) {
    if (is_added(tables_->type(id))) continue;
    const std::string text = piece(id);
    merged.clear();
    tables_->bpe.merge(text, scratch, merged);
    if ((merged.size() == 1 && merged[0] == id) || unicode::find_invalid(text) != std::string::npos) continue;
    size_t pieces = 0;
    tables_->splitter.split(text, [&](std::string_view) { ++pieces; });
    if (pieces == 1) return true;
  }
  return false;
}

}  // namespace lfm
