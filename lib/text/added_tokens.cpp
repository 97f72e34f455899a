#include "lib/text/added_tokens.h"

#include <algorithm>

#include "lib/text/sentence_piece.h"
#include "lib/text/unicode.h"

namespace lfm {

std::optional<std::string> normalized(const Vocabulary& vocabulary, std::string_view text) {
  if (vocabulary.nfc) return unicode::nfc(text);
  if (!vocabulary.is_sentence_piece() || is_metaspace(vocabulary.spelling)) return std::nullopt;
  return mark_spaces(text, vocabulary.spelling == Spelling::kPrepend && !text.empty());
}

AddedTokens::AddedTokens(const Vocabulary& vocabulary, bool after_normalizer) {
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (!is_added(vocabulary.types[id])) continue;
    const std::string& token = vocabulary.tokens[id];
    const auto found = vocabulary.added_rules.find(id);
    const AddedTokenRules rules = found == vocabulary.added_rules.end() ? AddedTokenRules() : found->second;
    if (rules.normalized != after_normalizer || token.empty() || unicode::find_invalid(token) != std::string::npos)
      continue;
    entries_.push_back({after_normalizer ? normalized(vocabulary, token).value_or(token) : token, id, rules});
    first_bytes_.set(static_cast<uint8_t>(entries_.back().text[0]));
  }
  std::ranges::sort(entries_, {}, &Entry::text);
}

const AddedTokens::Entry* AddedTokens::longest_prefix(std::string_view text) const {
  // The last entry that sorts no later than the text is its longest prefix, or bounds the length of that prefix.
  while (!text.empty()) {
    const auto after = std::ranges::partition_point(entries_, [&](const Entry& entry) { return entry.text <= text; });
    if (after == entries_.begin()) break;
    const Entry& entry = after[-1];
    if (text.starts_with(entry.text)) return &entry;
    text = text.substr(0, std::ranges::mismatch(text, entry.text).in1 - text.begin());
  }
  return nullptr;
}

void AddedTokens::encode(std::string_view text, std::vector<TokenId>& ids,
                         const std::function<void(std::string_view)>& encode_gap) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const Entry* entry = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (entry == nullptr) {
      ++at;
      continue;
    }
    std::string_view before = text.substr(0, at), after = text.substr(at + entry->text.size());
    at += entry->text.size();
    if (entry->rules.single_word && ((!before.empty() && unicode::is_word(unicode::last(before).code)) ||
                                     (!after.empty() && unicode::is_word(unicode::first(after).code)))) {
      continue;
    }
    while (entry->rules.lstrip && before.size() > done && unicode::is_space(unicode::last(before).code)) {
      before.remove_suffix(unicode::last(before).bytes);
    }
    while (entry->rules.rstrip && !after.empty() && unicode::is_space(unicode::first(after).code)) {
      after.remove_prefix(unicode::first(after).bytes);
    }
    if (before.size() > done) encode_gap(before.substr(done));
    ids.push_back(entry->id);
    done = text.size() - after.size();
  }
  if (done < text.size()) encode_gap(text.substr(done));
}

}  // namespace lfm
