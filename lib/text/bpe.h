// Byte-pair encoding of one piece of text.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "lib/text/vocabulary.h"

namespace lfm {

/// The bytes that a token in the byte-level alphabet stands for.
std::string bytes_of_token(std::string_view spelling);

/// The reverse. `out` is overwritten.
void spell_bytes(std::string_view bytes, std::string& out);

class Bpe {
 public:
  /// Buffers that one thread reuses from piece to piece.
  struct Scratch {
    struct Symbol {
      TokenId id;
      int32_t previous, next;
    };
    std::string spelling;
    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;
  };

  /// Keeps a reference to `vocabulary`. Refuses repeated tokens, and merges of tokens that do not exist.
  explicit Bpe(const Vocabulary& vocabulary);

  /// Appends the ids of `piece`.
  void encode(std::string_view piece, Scratch& scratch, std::vector<TokenId>& ids) const;
  /// The same by merges alone, whatever `ignore_merges` says. Gives the rank of the last one applied.
  std::optional<uint32_t> merge(std::string_view piece, Scratch& scratch, std::vector<TokenId>& ids) const;

 private:
  static constexpr TokenId kNone = -1;
  struct TokenSlot {
    uint32_t hash = 0;
    TokenId id = kNone;
  };
  struct MergeSlot {
    TokenId left = kNone, right = kNone, result = kNone;
    uint32_t rank = 0;
  };

  // Both tables use open addressing. These give the slot that holds the key, or the empty one where it belongs.
  size_t token_slot(std::string_view spelling, uint32_t hash) const;
  size_t merge_slot(TokenId left, TokenId right) const;
  TokenId find(std::string_view spelling) const;
  void find_bytes();
  void encode_word(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const;
  void spell_out(std::string_view piece, std::vector<Scratch::Symbol>& symbols) const;

  const Vocabulary& vocabulary_;
  std::vector<TokenSlot> tokens_;
  std::vector<MergeSlot> merges_;
  std::array<TokenId, 256> byte_ids_{};
  /// No merge joins a word to the "▁" that follows it, so a SentencePiece text may be cut there.
  bool words_stand_alone_ = vocabulary_.is_sentence_piece();
  /// Tokens that merges were seen to build from their own bytes. Most pieces are one of these, and cost one look-up.
  mutable std::vector<std::atomic<bool>> reachable_;
};

}  // namespace lfm
