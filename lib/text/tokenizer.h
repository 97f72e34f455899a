// BPE, byte-level or SentencePiece's, with the ids that the `tokenizers` library gives.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/text/vocabulary.h"

namespace lfm {

/// Immutable: copies share their tables, and any number of threads may use one at once.
class Tokenizer {
 public:
  explicit Tokenizer(Vocabulary vocabulary);

  const Vocabulary& vocabulary() const;

  /// With BOS and EOS where the model asks for them. Refuses text that is not UTF-8.
  std::vector<TokenId> encode(std::string_view text) const;
  /// Adds neither BOS nor EOS: for rendered chats, whose template writes them.
  std::vector<TokenId> encode_plain(std::string_view text) const;

  /// The token's raw bytes, which may be part of a character. Empty for placeholders and ids past the vocabulary.
  /// A token that `opens` a text or an answer loses the space that SentencePiece puts before the first word.
  std::string piece(TokenId id, bool opens = false) const;
  /// The pieces joined, control tokens included.
  std::string decode(std::span<const TokenId> ids) const;

  bool is_stop(TokenId id) const;
  bool is_control(TokenId id) const;

  /// Whether any text gets other ids when `ignore_merges` is flipped: whether merges miss a token that can be a piece.
  bool depends_on_ignore_merges() const;

 private:
  struct Tables;
  std::vector<TokenId> encode_text(std::string_view text, bool find_added) const;

  std::shared_ptr<const Tables> tables_;
};

}  // namespace lfm
