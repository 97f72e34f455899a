#include "lib/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

namespace lfm::unicode {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

const utf8proc_uint8_t* bytes_of(std::string_view text) { return reinterpret_cast<const uint8_t*>(text.data()); }
bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

void append_nfc(std::string& out, std::string_view text) {
  utf8proc_uint8_t* mapped = nullptr;
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  const auto size = utf8proc_map(bytes_of(text), std::ssize(text), &mapped, options);
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(mapped, std::free);
  if (size < 0) throw std::bad_alloc();
  out.append(reinterpret_cast<const char*>(mapped), size);
}

}  // namespace

Character first(std::string_view text) {
  if (is_ascii(text[0])) return {static_cast<char32_t>(text[0]), 1};
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
  return size < 0 ? Character{kReplacement, 1} : Character{static_cast<char32_t>(code), static_cast<size_t>(size)};
}

Character last(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < 4 && (text[start] & 0xC0) == 0x80) --start;
  const Character found = first(text.substr(start));
  return start + found.bytes == text.size() ? found : Character{kReplacement, 1};
}

void append(std::string& text, char32_t code) {
  utf8proc_uint8_t bytes[4];
  text.append(reinterpret_cast<const char*>(bytes), utf8proc_encode_char(static_cast<int32_t>(code), bytes));
}

size_t find_invalid(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const Character character = first(text.substr(at));
    if (character.code == kReplacement && character.bytes == 1) return at;
    at += character.bytes;
  }
  return std::string_view::npos;
}

bool is_space(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_word(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  const bool joiner = code == 0x200C || code == 0x200D;
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         joiner;
}

std::string nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  // ASCII is normal already, and composes only with what follows it.
  while (!text.empty()) {
    const auto begin = std::ranges::find_if_not(text, is_ascii);
    if (begin == text.end()) break;
    const size_t from = std::max<ptrdiff_t>(begin - text.begin() - 1, 0);
    const size_t to = std::find_if(begin, text.end(), is_ascii) - text.begin();
    out += text.substr(0, from);
    append_nfc(out, text.substr(from, to - from));
    text.remove_prefix(to);
  }
  return out += text;
}

std::string with_unix_newlines(std::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    if (!text.substr(i).starts_with("\r\n")) out += text[i] == '\r' ? '\n' : text[i];
  }
  return out;
}

}  // namespace lfm::unicode
