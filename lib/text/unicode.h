// The few operations on UTF-8 that the tokenizer and the template engine share.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lfm::unicode {

struct Character {
  char32_t code;
  size_t bytes;
};

/// The ends of a text that is not empty. A byte that is not UTF-8 reads as U+FFFD.
Character first(std::string_view text);
Character last(std::string_view text);
void append(std::string& text, char32_t code);

/// The offset of the first byte that is not UTF-8, or `npos`.
size_t find_invalid(std::string_view text);

/// Unicode's White_Space property.
bool is_space(char32_t code);
/// What `\w` matches.
bool is_word(char32_t code);

/// `text` must be UTF-8.
std::string nfc(std::string_view text);

/// CRLF and CR become LF.
std::string with_unix_newlines(std::string_view text);

}  // namespace lfm::unicode
