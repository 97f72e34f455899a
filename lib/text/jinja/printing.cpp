#include "lib/text/jinja/printing.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "lib/text/unicode.h"

namespace lfm::jinja {
namespace {

std::string float_text(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);  // Shortest digits, with Python's thresholds for an exponent.
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

bool is_printable(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/// Quotes `text`. `spell` gives the escape for a character that has no short one, or nothing to keep it.
template <class Spell>
std::string quote(std::string_view text, char mark, const Spell& spell) {
  std::string out(1, mark);
  while (!text.empty()) {
    const auto [code, bytes] = unicode::first(text);
    if (code == static_cast<char32_t>(mark) || code == '\\') out += '\\';
    const std::string escape = code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : spell(code);
    out += escape.empty() ? text.substr(0, bytes) : escape;
    text.remove_prefix(bytes);
  }
  return out + mark;
}

std::string string_repr(const std::string& text) {
  const bool use_double = text.contains('\'') && !text.contains('"');
  return quote(text, use_double ? '"' : '\'', [](uint32_t code) -> std::string {
    if (is_printable(code)) return {};
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
}

struct JsonWriter {
  bool ascii = false, sort_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ", colon = ": ", out;

  void write_string(const std::string& text) {
    out += quote(text, '"', [&](uint32_t code) -> std::string {
      if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
      if (code >= ' ' && (!ascii || code < 0x7F)) return {};
      if (code < 0x10000) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    });
  }

  static std::string scalar(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.cannot("write as JSON");
    if (std::isfinite(value.real())) return to_text(value);
    return std::isnan(value.real()) ? "NaN" : value.real() > 0 ? "Infinity" : "-Infinity";
  }

  void new_line(int depth) {
    if (indent) out += '\n';
    for (int level = 0; indent && level < depth; ++level) check_size((out += *indent).size());
  }

  void write(const Value& value, int depth) {
    check_size(out.size());
    const bool is_dict = value.is(Kind::kDict);
    if (value.is(Kind::kString)) return write_string(value.text());
    if (!is_dict && !value.is(Kind::kList) && !value.is(Kind::kTuple)) {
      out += scalar(value);
      return;
    }
    Entries entries = is_dict ? value.entries() : Entries();
    if (sort_keys) std::ranges::stable_sort(entries, less, &Entries::value_type::first);
    out += is_dict ? '{' : '[';
    for (int64_t i = 0; i < value.length(); ++i) {
      if (i > 0) out += comma;
      new_line(depth + 1);
      if (is_dict) {
        const Value& key = entries[i].first;
        write_string(key.is(Kind::kString) ? key.text() : scalar(key));
        out += colon;
      }
      write(is_dict ? entries[i].second : value.items()[i], depth + 1);
    }
    if (value.length() > 0) new_line(depth);
    out += is_dict ? '}' : ']';
  }
};

}  // namespace

std::string to_text(const Value& value) {
  if (value.is(Kind::kUndefined)) return {};
  return value.is(Kind::kString) ? value.text() : to_repr(value);
}

std::string to_repr(const Value& value) {
  std::string parts;
  const auto add = [&](const std::string& part) { parts += (parts.empty() ? "" : ", ") + part; };
  switch (value.kind()) {
    case Kind::kUndefined:
      return "Undefined";
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return value.truthy() ? "True" : "False";
    case Kind::kInt:
      return std::to_string(value.integer());
    case Kind::kFloat:
      return float_text(value.real());
    case Kind::kString:
      return value.is_markup() ? "Markup(" + string_repr(value.text()) + ")" : string_repr(value.text());
    case Kind::kList:
    case Kind::kTuple:
      for (const Value& item : value.items()) add(to_repr(item));
      return value.is(Kind::kList) ? "[" + parts + "]" : "(" + parts + (value.length() == 1 ? ",)" : ")");
    case Kind::kDict:
      for (const auto& [key, item] : value.entries()) add(to_repr(key) + ": " + to_repr(item));
      return "{" + parts + "}";
    default:
      unsupported("printing a " + value.type_name());
  }
}

std::string to_json_text(const Value& value, const Arguments& arguments) {
  const Items bound = arguments.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonWriter writer{.ascii = bound[0].truthy(), .sort_keys = bound[3].truthy()};
  if (const Value& indent = bound[1]; given(indent)) {
    const int64_t spaces = indent.is(Kind::kString) ? 0 : std::max<int64_t>(indent.integer(), 0);
    check_size(spaces);
    writer.indent = indent.is(Kind::kString) ? indent.text() : std::string(spaces, ' ');
    writer.comma = ",";
  }
  if (given(bound[2])) {
    const Items separators = bound[2].iterate();
    if (separators.size() != 2) fail("tojson needs two separators");
    writer.comma = separators[0].text();
    writer.colon = separators[1].text();
  }
  writer.write(value, 0);
  return std::move(writer.out);
}

Value escape_html(const Value& value) {
  if (value.is_markup()) return value;
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string out;
  for (const char c : to_text(value)) {
    const size_t index = kSpecial.find(c);
    out += index == std::string_view::npos ? std::string_view(&c, 1) : kEntities[index];
  }
  return Value(std::move(out)).with_markup(true);
}

std::string percent_format(const std::string& pattern, const Items& values) {
  std::string out;
  size_t used = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const bool is_marked = pattern[i] == '%';
    if (is_marked) ++i;
    if (!is_marked || pattern[i] == '%') {
      out += pattern[i];
      continue;
    }
    const char code = pattern[i];
    if (code != 's' && code != 'r' && code != 'd') unsupported("the format '" + pattern + "'");
    if (used == values.size()) fail("the format '" + pattern + "' has too few values");
    const Value& value = values[used++];
    out += code == 's' ? to_text(value) : to_repr(code == 'd' ? Value(value.integer()) : value);
    check_size(out.size());
  }
  if (used != values.size()) fail("the format '" + pattern + "' has too many values");
  return out;
}

std::string brace_format(const std::string& pattern, const Arguments& arguments) {
  std::string out;
  size_t next = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char c = pattern[i];
    if ((c != '{' && c != '}') || pattern[++i] == c) {
      out += c;
      continue;
    }
    const size_t end = pattern.find('}', i);
    if (c == '}' || end == std::string::npos) fail("the format '" + pattern + "' has an unmatched brace");
    const std::string field = pattern.substr(i, end - i);
    const Value* value = find_name(arguments.named, field);
    if (field.find_first_not_of("0123456789") == std::string::npos) {
      const size_t index = field.empty() ? next++ : std::strtoull(field.c_str(), nullptr, 10);
      if (index < arguments.positional.size()) value = &arguments.positional[index];
    }
    if (value == nullptr) unsupported("the format field '{" + field + "}'");
    check_size((out += to_text(*value)).size());
    i = end;
  }
  return out;
}

}  // namespace lfm::jinja
