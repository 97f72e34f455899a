#include "lib/text/sentence_piece.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace lfm {
namespace {

constexpr std::string_view kSpellingNames[] = {"byte-level", "prepend", "replace", "always", "first", "never"};

void append_replaced(std::string& out, std::string_view text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos; text.remove_prefix(at + from.size())) {
    out.append(text.substr(0, at)).append(to);
  }
  out += text;
}

}  // namespace

std::string_view name_of(Spelling spelling) { return kSpellingNames[std::to_underlying(spelling)]; }

std::optional<Spelling> spelling_named(std::string_view name) {
  const auto* found = std::ranges::find(kSpellingNames, name);
  if (found == std::end(kSpellingNames)) return std::nullopt;
  return static_cast<Spelling>(found - std::begin(kSpellingNames));
}

std::string mark_spaces(std::string_view text, bool with_prefix) {
  std::string marked(with_prefix ? kSpaceMark : "");
  append_replaced(marked, text, " ", kSpaceMark);
  return marked;
}

std::string unmark_spaces(std::string_view token) {
  std::string text;
  append_replaced(text, token, kSpaceMark, " ");
  return text;
}

std::optional<char> byte_named(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace lfm
