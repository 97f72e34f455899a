// Finds added tokens, such as "<|im_end|>", in text.
#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/text/vocabulary.h"

namespace lfm {

/// `text` after the vocabulary's normalizer, or nothing if it has none.
std::optional<std::string> normalized(const Vocabulary& vocabulary, std::string_view text);

class AddedTokens {
 public:
  /// Takes the tokens that are looked for after normalization, or those looked for before it.
  AddedTokens(const Vocabulary& vocabulary, bool after_normalizer);

  /// Appends the id of each leftmost, longest match, and calls `encode_gap` for the text between them.
  void encode(std::string_view text, std::vector<TokenId>& ids,
              const std::function<void(std::string_view)>& encode_gap) const;

 private:
  struct Entry {
    std::string text;
    TokenId id;
    AddedTokenRules rules;
  };
  const Entry* longest_prefix(std::string_view text) const;

  std::vector<Entry> entries_;  // Sorted by text.
  std::bitset<256> first_bytes_;
};

}  // namespace lfm
