#include "lib/text/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "lib/text/jinja/strings.h"
#include "lib/text/unicode.h"

namespace lfm::jinja {
namespace {

using Type = Token::Type;
constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNowhere && peek(tag + 1) != '{' && peek(tag + 1) != '%' && peek(tag + 1) != '#') {
        tag = rest_.find('{', tag + 1);
      }
      if (tag == kNowhere) {
        emit(Type::kText, rest_.size());
        break;
      }
      const char kind = peek(tag + 1), sign = peek(tag + 2);
      read_text(tag, kind, sign);
      if (kind != '#') tokens_.push_back({Type::kSymbol, {'{', kind}, line_});
      take(sign == '-' || sign == '+' ? 3 : 2);
      kind == '#' ? skip_comment() : read_tag(kind == '{' ? "}}" : "%}");
    }
    tokens_.push_back({Type::kEnd, "the end of the template", line_});
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const { throw Failure(cause, line_); }
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  void emit(Type type, size_t bytes) { tokens_.push_back({type, std::string(take(bytes)), line_}); }
  void skip_space() { take(rest_.size() - strip_left(rest_).size()); }

  void read_text(size_t bytes, char next_tag, char sign) {
    const bool starts_line = at_line_start_;
    std::string_view text = take(bytes);
    const size_t last_line = text.rfind('\n') + 1;
    if (sign == '-') {
      text = strip_right(text);
    } else if (sign != '+' && next_tag != '{' && (last_line > 0 || starts_line) &&
               strip(text.substr(last_line)).empty()) {
      text = text.substr(0, last_line);
    }
    if (!text.empty()) tokens_.push_back({Type::kText, std::string(text), line_});
  }

  void trim_after_tag(char sign, bool is_block) {
    if (sign == '-') skip_space();
    if (sign != '-' && sign != '+' && is_block && peek() == '\n') take(1);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) refuse("a comment is not closed");
    const char sign = end > 0 ? rest_[end - 1] : '\0';
    take(end + 2);
    trim_after_tag(sign, true);
  }

  void read_tag(std::string_view closer) {
    const bool is_block = closer == "%}";
    for (int open_braces = 0;;) {
      skip_space();
      if (rest_.empty()) refuse("a tag is not closed with " + std::string(closer));
      const char c = peek();
      const size_t sign = c == '-' || (c == '+' && is_block) ? 1 : 0;
      if (open_braces == 0 && rest_.substr(sign).starts_with(closer)) {
        take(sign);
        emit(Type::kSymbol, 2);
        return trim_after_tag(c, is_block);
      }
      open_braces += c == '{' ? 1 : c == '}' ? -1 : 0;
      read_token();
    }
  }

  void read_token() {
    const char c = peek();
    if (c == '"' || c == '\'') return read_string();
    if (is_digit(c)) return read_number();
    if (is_name_part(c)) return emit(Type::kName, std::ranges::find_if_not(rest_, is_name_part) - rest_.begin());
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return emit(Type::kSymbol, 2);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(c) == kNowhere) {
      refuse("the character '" + std::string(rest_.substr(0, unicode::first(rest_).bytes)) + "' is unexpected");
    }
    emit(Type::kSymbol, 1);
  }

  void read_number() {
    size_t end = 0;
    const auto digits_after = [&](size_t skipped) {
      if (!is_digit(peek(end + skipped))) return;
      end += skipped;
      while (is_digit(peek(end)) || (peek(end) == '_' && is_digit(peek(end + 1)))) ++end;
    };
    digits_after(0);
    const bool is_index = tokens_.back().type == Type::kSymbol && tokens_.back().text == ".";  // As in "pair.0.1".
    if (!is_index && peek(end) == '.') digits_after(1);
    if (peek(end) == 'e' || peek(end) == 'E') digits_after(peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
    emit(Type::kNumber, end);
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (peek() != quote) {
      if (rest_.empty()) refuse("a string is not closed");
      const char c = take(1)[0];
      c == '\\' ? read_escape(text) : text.push_back(c);
    }
    take(1);
    tokens_.push_back({Type::kString, std::move(text), line_});
  }

  void read_escape(std::string& text) {
    const char c = peek();
    if (const size_t simple = std::string_view("\\'\"abfnrtv\n").find(c); simple != kNowhere) {
      take(1);
      if (c != '\n') text += "\\'\"\a\b\f\n\r\t\v"[simple];
      return;
    }
    if (c == 'N' || (c & 0x80) != 0)
      refuse("a backslash before 'N' or before a character outside ASCII is not supported");
    const size_t hex_digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    if (hex_digits == 0 && (c < '0' || c > '7')) return text.push_back('\\');
    if (hex_digits > 0) take(1);
    const std::string_view digits = rest_.substr(0, hex_digits > 0 ? hex_digits : 3);
    uint32_t code = 0;
    const size_t used =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, hex_digits > 0 ? 16 : 8).ptr -
        digits.data();
    if (used < hex_digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) refuse("a string has a bad escape");
    take(used);
    unicode::append(text, code);
  }

  std::string_view rest_;
  std::vector<Token> tokens_;
  int line_ = 1;
  bool at_line_start_ = true;
};

}  // namespace

std::vector<Token> lex(std::string_view source) {
  check_size(source.size() * sizeof(Token));
  if (unicode::find_invalid(source) != kNowhere) fail("the text is not UTF-8");
  std::string text = unicode::with_unix_newlines(source);
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace lfm::jinja
