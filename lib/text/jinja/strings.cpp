#include "lib/text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>

#include "lib/text/jinja/budget.h"
#include "lib/text/jinja/printing.h"
#include "lib/text/unicode.h"

namespace lfm::jinja {
namespace {

using View = std::string_view;
constexpr size_t kNowhere = View::npos;

bool is_stripped(View character, const Value& characters) {
  return given(characters) ? search(characters.text(), character) != kNowhere
                           : is_python_space(unicode::first(character).code);
}

bool is_cased(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

int64_t count_or_all(const Value& count) { return given(count) ? count.integer() : -1; }

Items split_words(View text, int64_t most) {
  Items parts;
  for (text = strip_left(text); !text.empty(); text = strip_left(text)) {
    size_t end = std::ssize(parts) == most ? text.size() : 0;
    while (end < text.size() && !is_python_space(unicode::first(text.substr(end)).code)) ++end;
    parts.emplace_back(text.substr(0, end));
    check_size(parts.size() * sizeof(Value));
    text.remove_prefix(end);
  }
  return parts;
}

Value split(View text, const Arguments& arguments, bool from_right) {
  const Items bound = arguments.bind({"sep", "maxsplit"});
  const int64_t most = count_or_all(bound[1]);
  if (!given(bound[0]) && from_right && most >= 0) unsupported("rsplit with a limit but no separator");
  if (!given(bound[0])) return split_words(text, most);
  const std::string& separator = bound[0].text();
  if (separator.empty()) fail("the separator of split is empty");
  Items parts;
  while (std::ssize(parts) != most) {
    const size_t at = search(text, separator, from_right);
    if (at == kNowhere) break;
    const View before = text.substr(0, at), after = text.substr(at + separator.size());
    parts.emplace_back(from_right ? after : before);
    check_size(parts.size() * sizeof(Value));
    text = from_right ? before : after;
  }
  parts.emplace_back(text);
  return from_right ? Items(parts.rbegin(), parts.rend()) : std::move(parts);
}

Value has_affix(View text, const Arguments& arguments, bool at_end) {
  const Value affix = arguments.bind({"affix"})[0];
  return std::ranges::any_of(affix.is(Kind::kTuple) ? affix.items() : Items{affix}, [&](const Value& one) {
    spend_bytes(one.weight());
    return at_end ? text.ends_with(one.text()) : text.starts_with(one.text());
  });
}

Value character_index(View text, size_t offset) {
  return offset == kNowhere ? -1 : Value(text.substr(0, offset)).length();
}

std::string only_text(const Arguments& arguments) { return arguments.bind({"text"})[0].text(); }

using Method = Value (*)(View, const Arguments&);

template <View (*kStrip)(View, const Value&)>
Value stripped(View text, const Arguments& arguments) {
  return kStrip(text, arguments.bind({"chars"})[0]);
}

template <auto kOperation>
Value without_arguments(View text, const Arguments& arguments) {
  arguments.bind({});
  return kOperation(text);
}

Value replace_method(View text, const Arguments& arguments) {
  const Items bound = arguments.bind({"old", "new", "count"});
  return replace(text, bound[0].text(), bound[1].text(), count_or_all(bound[2]));
}

Value join(View separator, const Arguments& arguments) {
  std::string out;
  View before;
  for (const Value& part : arguments.bind({"iterable"})[0].iterate()) {
    check_size(out.append(std::exchange(before, separator)).append(part.text()).size());
  }
  return out;
}

Value remove_prefix(View text, const Arguments& arguments) {
  const std::string prefix = only_text(arguments);
  return text.substr(text.starts_with(prefix) ? prefix.size() : 0);
}

Value remove_suffix(View text, const Arguments& arguments) {
  const std::string suffix = only_text(arguments);
  return text.substr(0, text.size() - (text.ends_with(suffix) ? suffix.size() : 0));
}

const std::map<View, Method>& methods() {
  static const std::map<View, Method> table = {
      {"capitalize", without_arguments<capitalize>},
      {"count", [](View s, const Arguments& a) -> Value { return split(s, {{only_text(a)}}, false).length() - 1; }},
      {"endswith", [](View s, const Arguments& a) { return has_affix(s, a, true); }},
      {"find", [](View s, const Arguments& a) { return character_index(s, search(s, only_text(a))); }},
      {"format", [](View s, const Arguments& a) -> Value { return brace_format(std::string(s), a); }},
      {"join", join},
      {"lower", without_arguments<lower>},
      {"lstrip", stripped<strip_left>},
      {"removeprefix", remove_prefix},
      {"removesuffix", remove_suffix},
      {"replace", replace_method},
      {"rfind", [](View s, const Arguments& a) { return character_index(s, search(s, only_text(a), true)); }},
      {"rsplit", [](View s, const Arguments& a) { return split(s, a, true); }},
      {"rstrip", stripped<strip_right>},
      {"split", [](View s, const Arguments& a) { return split(s, a, false); }},
      {"splitlines", without_arguments<split_lines>},
      {"startswith", [](View s, const Arguments& a) { return has_affix(s, a, false); }},
      {"strip", stripped<strip>},
      {"upper", without_arguments<upper>},
  };
  return table;
}

/// Python has these too. They count as defined, and are refused when called.
constexpr View kOtherMethods =
    " casefold center encode expandtabs format_map index isalnum isalpha isascii isdecimal isdigit isidentifier islower"
    " isnumeric isprintable isspace istitle isupper ljust maketrans partition rindex rjust rpartition swapcase title"
    " translate zfill ";

}  // namespace

bool is_python_space(char32_t code) { return unicode::is_space(code) || (code >= 0x1C && code <= 0x1F); }

size_t search(View text, View wanted, bool from_right) {
  if (wanted.size() > text.size()) return kNowhere;
  const size_t last = text.size() - wanted.size();
  for (size_t tried = 0; tried <= last; ++tried) {
    const size_t at = from_right ? last - tried : tried;
    if (!wanted.empty() && text[at] != wanted[0]) continue;
    spend_bytes(sizeof(Value) + wanted.size());
    if (text.substr(at).starts_with(wanted)) {
      spend_bytes(tried);
      return at;
    }
  }
  spend_bytes(last);
  return kNowhere;
}

View strip_left(View text, const Value& characters) {
  while (!text.empty() && is_stripped(text.substr(0, unicode::first(text).bytes), characters)) {
    text.remove_prefix(unicode::first(text).bytes);
  }
  return text;
}

View strip_right(View text, const Value& characters) {
  while (!text.empty() && is_stripped(text.substr(text.size() - unicode::last(text).bytes), characters)) {
    text.remove_suffix(unicode::last(text).bytes);
  }
  return text;
}

View strip(View text, const Value& characters) { return strip_left(strip_right(text, characters), characters); }

std::string lower(View text) {
  std::string out;
  for (char32_t previous = 0; !text.empty();) {
    const auto [code, bytes] = unicode::first(text);
    text.remove_prefix(bytes);
    const bool final_sigma =
        code == U'Σ' && is_cased(previous) && (text.empty() || !is_cased(unicode::first(text).code));
    unicode::append(out, final_sigma ? U'ς' : utf8proc_tolower(static_cast<int32_t>(code)));
    if (code == U'İ') unicode::append(out, U'\u0307');
    previous = code;
  }
  return out;
}

std::string upper(View text) {
  std::string out;
  for (; !text.empty(); text.remove_prefix(unicode::first(text).bytes)) {
    // A small letter that folds to several, such as ß, also has several capitals.
    const auto code = static_cast<int32_t>(unicode::first(text).code);
    int32_t folded[4];
    const auto count = utf8proc_decompose_char(code, folded, std::size(folded), UTF8PROC_CASEFOLD, nullptr);
    const bool expands = count > 1 && utf8proc_category(code) == UTF8PROC_CATEGORY_LL;
    for (int i = 0; i < (expands ? count : 1); ++i) unicode::append(out, utf8proc_toupper(expands ? folded[i] : code));
  }
  return out;
}

std::string capitalize(View text) {
  if (text.empty()) return {};
  const View initial = text.substr(0, unicode::first(text).bytes);
  const std::string capitals = upper(initial);
  const size_t first = unicode::first(capitals).bytes;
  return capitals.substr(0, first) + lower(capitals.substr(first)) + lower(text).substr(lower(initial).size());
}

std::string replace(View text, View old_text, View new_text, int64_t count) {
  std::string out;
  for (size_t from = 0; count-- != 0;) {
    const size_t at = !old_text.empty() ? search(text, old_text) : from <= text.size() ? from : kNowhere;
    if (at == kNowhere) break;
    check_size(out.append(text.substr(0, at)).append(new_text).size());
    text.remove_prefix(at + old_text.size());
    if (old_text.empty()) from = text.empty() ? 1 : unicode::first(text).bytes;
  }
  return out += text;
}

Items split_lines(View text) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  Items lines;
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, bytes] = unicode::first(text.substr(at));
    const size_t next = at + (text.substr(at).starts_with("\r\n") ? 2 : bytes);
    if (kBreaks.find(code) != kNowhere) {
      lines.emplace_back(text.substr(start, at - start));
      check_size(lines.size() * sizeof(Value));
      start = next;
    }
    at = next;
  }
  if (start < text.size()) lines.emplace_back(text.substr(start));
  return lines;
}

std::optional<Value> string_method(const Value& self, const std::string& name) {
  const auto found = methods().find(name);
  const Method method = found == methods().end() ? nullptr : found->second;
  if (method == nullptr && kOtherMethods.find(" " + name + " ") == kNowhere) return std::nullopt;
  const auto call = [self, name, method](const Arguments& arguments) {
    if (method == nullptr) unsupported("the string method '" + name + "'");
    if (self.is_markup() && !name.ends_with("with")) unsupported("the method '" + name + "' on text marked safe");
    return method(self.text(), arguments);
  };
  return Value::function(call, self);
}

}  // namespace lfm::jinja
