#include "lib/text/bpe.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "formats/error.h"
#include "lib/text/sentence_piece.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

/// Printable Latin-1 bytes stand for themselves; the other 68 take the code points from 256 on, in order.
constexpr std::array<char16_t, 256> kLetterOfByte = [] {
  std::array<char16_t, 256> letters{};
  char16_t spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = printable ? static_cast<char16_t>(byte) : spare++;
  }
  return letters;
}();

constexpr auto kByteOfLetter = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kLetterOfByte[byte]] = static_cast<int16_t>(byte);
  return bytes;
}();

uint32_t hash_of(std::string_view text) { return static_cast<uint32_t>(std::hash<std::string_view>()(text)); }
size_t slots_for(size_t keys) { return std::bit_ceil(keys + keys / 2 + 1); }

}  // namespace

void spell_bytes(std::string_view bytes, std::string& out) {
  out.clear();
  for (const char byte : bytes) {
    const char16_t letter = kLetterOfByte[static_cast<uint8_t>(byte)];
    if (letter >= 0x80) out += static_cast<char>(0xC0 | letter >> 6);
    out += static_cast<char>(letter >= 0x80 ? 0x80 | (letter & 0x3F) : letter);
  }
}

std::string bytes_of_token(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const auto [code, size] = unicode::first(rest);
    if (code >= kByteOfLetter.size() || kByteOfLetter[code] < 0) return std::string(spelling);
    bytes += static_cast<char>(kByteOfLetter[code]);
    rest.remove_prefix(size);
  }
  return bytes;
}

Bpe::Bpe(const Vocabulary& vocabulary)
    : vocabulary_(vocabulary),
      tokens_(slots_for(vocabulary.tokens.size())),
      merges_(slots_for(vocabulary.merges.size())),
      reachable_(vocabulary.tokens.size()) {
  const std::string fix = "Use the model's original tokenizer";
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.types[id] == TokenType::kUnused) continue;
    const std::string& token = vocabulary.tokens[id];
    const uint32_t hash = hash_of(token);
    TokenSlot& slot = tokens_[token_slot(token, hash)];
    if (slot.id != kNone) {
      throw Error(vocabulary.where, fmt::format("tokens {} and {} are both \"{}\"", slot.id, id, token), fix);
    }
    slot = {hash, id};
  }
  find_bytes();
  std::string text;
  uint32_t rank = 0;
  for (const std::string_view rule : vocabulary.merges) {
    const size_t space = std::min(rule.find(' '), rule.size());
    const std::string_view left = rule.substr(0, space), right = rule.substr(std::min(space + 1, rule.size()));
    const MergeSlot slot{find(left), find(right), find(text.assign(left).append(right)), rank++};
    if (slot.left == kNone || slot.right == kNone || slot.result == kNone) {
      throw Error(vocabulary.where, fmt::format("the merge \"{}\" needs a token that the vocabulary lacks", rule), fix);
    }
    merges_[merge_slot(slot.left, slot.right)] = slot;
    if (right.starts_with(kSpaceMark) && !left.ends_with(kSpaceMark)) words_stand_alone_ = false;
  }
}

void Bpe::find_bytes() {
  const auto unknown = std::ranges::find(vocabulary_.types, TokenType::kUnknown);
  std::string text;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string alone(1, static_cast<char>(byte));
    if (!vocabulary_.is_sentence_piece()) {
      spell_bytes(alone, text);
      byte_ids_[byte] = find(text);
      if (byte_ids_[byte] == kNone && unknown != vocabulary_.types.end())
        byte_ids_[byte] = static_cast<TokenId>(unknown - vocabulary_.types.begin());
      continue;
    }
    text = fmt::format("<0x{:02X}>", byte);
    byte_ids_[byte] = find(text);
    if (byte_ids_[byte] == kNone && (byte >= 0x80 || find(alone) == kNone)) {
      throw Error(vocabulary_.where,
                  fmt::format("a SentencePiece vocabulary without the token {} is not supported", text),
                  "Use a tokenizer that was trained with byte fallback");
    }
  }
}

size_t Bpe::token_slot(std::string_view spelling, uint32_t hash) const {
  for (size_t at = hash;; ++at) {
    at &= tokens_.size() - 1;
    const TokenSlot& slot = tokens_[at];
    if (slot.id == kNone || (slot.hash == hash && vocabulary_.tokens[slot.id] == spelling)) return at;
  }
}

size_t Bpe::merge_slot(TokenId left, TokenId right) const {
  const uint64_t pair = static_cast<uint64_t>(left) << 24 ^ static_cast<uint64_t>(right);
  for (size_t at = pair * 0x9E3779B97F4A7C15 >> 36;; ++at) {
    at &= merges_.size() - 1;
    const MergeSlot& slot = merges_[at];
    if (slot.left == kNone || (slot.left == left && slot.right == right)) return at;
  }
}

TokenId Bpe::find(std::string_view spelling) const { return tokens_[token_slot(spelling, hash_of(spelling))].id; }

void Bpe::encode(std::string_view piece, Scratch& scratch, std::vector<TokenId>& ids) const {
  for (size_t at = 0; words_stand_alone_ && (at = piece.find(kSpaceMark, at + 1)) != std::string_view::npos;) {
    if (piece.substr(0, at).ends_with(kSpaceMark)) continue;
    encode_word(piece.substr(0, at), scratch, ids);
    piece.remove_prefix(std::exchange(at, 0));
  }
  encode_word(piece, scratch, ids);
}

void Bpe::encode_word(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const {
  const bool byte_level = !vocabulary_.is_sentence_piece();
  if (byte_level) spell_bytes(word, scratch.spelling);
  const TokenId whole = find(byte_level ? scratch.spelling : word);
  const bool known = whole != kNone && !is_added(vocabulary_.types[whole]);
  if (known && (vocabulary_.ignore_merges || reachable_[whole].load(std::memory_order_relaxed))) {
    return ids.push_back(whole);
  }
  const size_t before = ids.size();
  merge(word, scratch, ids);
  if (known && ids.size() == before + 1 && ids.back() == whole)
    reachable_[whole].store(true, std::memory_order_relaxed);
}

void Bpe::spell_out(std::string_view piece, std::vector<Scratch::Symbol>& symbols) const {
  symbols.clear();
  const auto push = [&](TokenId id) {
    const auto at = static_cast<int32_t>(symbols.size());
    // Like `tokenizers`, drop a byte for which there is no token at all. SmolLM2 lacks a few control characters.
    if (id != kNone) symbols.push_back({id, at - 1, at + 1});
    return id != kNone;
  };
  const bool by_character = vocabulary_.is_sentence_piece();
  while (!piece.empty()) {
    const std::string_view part = by_character ? piece.substr(0, unicode::first(piece).bytes) : piece;
    piece.remove_prefix(part.size());
    if (by_character && push(find(part))) continue;
    for (const char byte : part) push(byte_ids_[static_cast<uint8_t>(byte)]);
  }
}

std::optional<uint32_t> Bpe::merge(std::string_view piece, Scratch& scratch, std::vector<TokenId>& ids) const {
  auto& symbols = scratch.symbols;
  auto& queue = scratch.queue;
  spell_out(piece, symbols);
  const auto end = static_cast<int32_t>(symbols.size());
  const auto rule_at = [&](int32_t at) -> const MergeSlot* {
    if (at < 0 || symbols[at].id == kNone || symbols[at].next == end) return nullptr;
    const MergeSlot& slot = merges_[merge_slot(symbols[at].id, symbols[symbols[at].next].id)];
    return slot.left == kNone ? nullptr : &slot;
  };
  // A heap of (rank, position) keeps a huge word at n log n. Entries that a merge outdates are skipped when they
  // surface.
  const auto offer = [&](int32_t at) {
    if (const MergeSlot* rule = rule_at(at)) {
      queue.push_back(uint64_t{rule->rank} << 32 | static_cast<uint32_t>(at));
      std::ranges::push_heap(queue, std::greater());
    }
  };
  for (int32_t at = 0; at < end; ++at) offer(at);
  std::optional<uint32_t> last_rank;
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const uint64_t entry = queue.back();
    queue.pop_back();
    const auto at = static_cast<int32_t>(entry);
    const MergeSlot* rule = rule_at(at);
    if (rule == nullptr || rule->rank != entry >> 32) continue;
    Scratch::Symbol &left = symbols[at], &right = symbols[left.next];
    last_rank = rule->rank;
    left.id = rule->result;
    left.next = right.next;
    right.id = kNone;
    if (left.next != end) symbols[left.next].previous = at;
    offer(left.previous);
    offer(at);
  }
  for (int32_t at = 0; at < end; at = symbols[at].next) ids.push_back(symbols[at].id);
  return last_rank;
}

}  // namespace lfm
