#include "lib/text/split_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/core.h>
#include <pcre2.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <vector>

#include "formats/error.h"

namespace lfm {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kLongestPattern = 1 << 16;  // PCRE2's own bound on a compiled one.
/// PCRE2's `\w` lacks the marks. Outside a class, Oniguruma's also has Latin-1's superscripts and fractions.
constexpr std::string_view kWord = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})", kLatinNumbers = "²³¹¼½¾";
/// PCRE2's `\s` also matches U+180E, and its `\h` and `\v` are kinds of space.
constexpr std::pair<char, std::string_view> kRespelt[] = {{'s', R"(\p{White_Space})"},
                                                          {'S', R"(\P{White_Space})"},
                                                          {'h', R"(\p{ASCII_Hex_Digit})"},
                                                          {'H', R"(\P{ASCII_Hex_Digit})"},
                                                          {'v', R"(\x0B)"}};
constexpr std::string_view kEscapesAlike = "dDaefnrtAzZR";
constexpr std::string_view kGroupsAlike[] = {"(?:", "(?i:", "(?-i:", "(?=", "(?!", "(?>", "(?<=", "(?<!"};

/// Whether the pattern can match without taking any text. Nothing if it is not valid.
std::optional<bool> may_match_empty(const std::string& pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) return std::nullopt;
  uint32_t result = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &result);
  pcre2_code_free(code);
  return result != 0;
}

class Translator {
 public:
  Translator(std::string_view pattern, const std::string& where) : rest_(pattern), where_(where) {}

  std::string run() {
    if (rest_.size() > kLongestPattern) refuse("so much text");
    if (rest_.starts_with("(?i)")) out_ += take(4);  // Anywhere else, it would also end an alternative.
    std::vector<size_t> groups;
    size_t atom = 0;  // Where the item that a count would repeat starts in `out_`.
    while (!rest_.empty()) {
      const char sign = rest_[0];
      if (sign == '{' && read_count(atom)) continue;
      const bool continues_letter = (static_cast<unsigned char>(sign) & 0xC0) == 0x80;
      if (!continues_letter && sign != '*' && sign != '+' && sign != '?') atom = out_.size();
      if (sign == '\\') {
        read_escape(false);
      } else if (sign == '[') {
        read_class();
      } else if (sign == '(') {
        groups.push_back(atom);
        read_opening();
      } else {
        if (sign == ')' && !groups.empty()) {
          atom = groups.back();
          groups.pop_back();
        }
        out_ += take(1);
      }
    }
    // PCRE2 10.42's JIT skips starting points that an atomic group needs.
    return (out_.find("(?>") == kNowhere ? "" : "(*NO_START_OPT)") + out_;
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    throw Error(where_, fmt::format("{} in the tokenizer's split pattern is not supported", what),
                "Spell the pattern without it in tokenizer.json");
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void read_opening() {
    const auto* kind = std::ranges::find_if(kGroupsAlike, [&](std::string_view one) { return rest_.starts_with(one); });
    const bool known = kind != std::end(kGroupsAlike);
    if (!known && (rest_.starts_with("(?") || rest_.starts_with("(*"))) refuse(fmt::format("the group {:.4}", rest_));
    out_ += take(known ? kind->size() : 1);
  }

  /// False if the brace is an ordinary character.
  bool read_count(size_t atom) {
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    const std::string_view range = rest_.substr(1, end - 1);
    const auto commas = std::ranges::count(range, ',');
    if (end == kNowhere || rest_[end] != '}' || commas > 1 || std::ssize(range) == commas) return false;
    // Oniguruma stops counting at a turn that takes nothing.
    if (out_.ends_with(')') && may_match_empty(out_.substr(atom)) == true) refuse("a count of what may be empty");
    out_ += fmt::format("{{{}{}}}", range.starts_with(',') ? "0" : "", range);
    take(end + 1);
    // These repeat what is counted. PCRE2 would make the count possessive or lazy.
    if (rest_.starts_with('+') || (rest_.starts_with('?') && commas == 0)) out_.insert(atom, "(?:").append(")");
    return true;
  }

  void read_class() {
    out_ += take(rest_.starts_with("[^") ? 2 : 1);
    if (rest_.starts_with(']')) out_ += take(1);
    while (!rest_.empty() && rest_[0] != ']') {
      if (rest_[0] == '[') refuse("a class within a class");
      if (rest_.starts_with("&&")) refuse("&&");
      if (rest_[0] == '\\') {
        read_escape(true);
      } else {
        out_ += take(1);
      }
    }
    out_ += take(1);
  }

  void read_escape(bool in_class) {
    const std::string_view escape = take(2);
    const char letter = escape.back();
    const auto* respelt = std::ranges::find(kRespelt, letter, &std::pair<char, std::string_view>::first);
    const std::string word = fmt::format("[{}{}]", kWord, kLatinNumbers);
    if (respelt != std::end(kRespelt)) {
      out_ += respelt->second;
    } else if (std::isalnum(static_cast<unsigned char>(letter)) == 0 || kEscapesAlike.find(letter) != kNowhere) {
      out_ += escape;
    } else if (letter == 'w') {
      out_ += in_class ? kWord : word;
    } else if (letter == 'W' && !in_class) {
      out_ += "[^" + word.substr(1);
    } else if (letter == 'b' && !in_class) {
      out_ += fmt::format("(?:(?<={0})(?!{0})|(?<!{0})(?={0}))", word);
    } else if (letter == 'B' && !in_class) {
      out_ += fmt::format("(?:(?<={0})(?={0})|(?<!{0})(?!{0}))", word);
    } else if ((letter == 'p' || letter == 'P') && rest_.starts_with('{')) {
      out_.append(escape).append(take(rest_.starts_with("{^") ? 2 : 1));
      const std::string_view name = take(rest_.find('}'));
      // By a script's bare name, PCRE2 also means the punctuation that it shares with others.
      if (may_match_empty(fmt::format(R"(\p{{sc={}}})", name)).has_value()) out_ += "sc=";
      out_.append(name).append(take(1));
    } else if (letter == 'x' && rest_.starts_with('{')) {
      out_.append(escape).append(take(rest_.find('}')));
      out_ += take(1);
    } else if (letter == 'u' || (letter == 'x' && !rest_.empty() && rest_[0] < '8')) {  // A higher one is a byte.
      out_ += fmt::format(R"(\x{{{}}})", take(letter == 'u' ? 4 : 2));
    } else {
      refuse(escape);
    }
  }

  std::string_view rest_;
  const std::string& where_;
  std::string out_;
};

}  // namespace

std::string translate_split_pattern(std::string_view pattern, const std::string& where) {
  return Translator(pattern, where).run();
}

}  // namespace lfm
