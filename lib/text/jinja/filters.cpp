#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <set>

#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/printing.h"
#include "lib/text/jinja/strings.h"
#include "lib/text/unicode.h"

namespace lfm::jinja {
namespace {

using Filter = Value (*)(const Value&, const Arguments&);

Value or_else(const Value& argument, const Value& otherwise) {
  return argument.is(Kind::kUndefined) ? otherwise : argument;
}

/// Follows a path such as "function.name" or "calls.0". Without a path, the item itself.
Value follow(Value item, const Value& path) {
  if (!given(path)) return item;
  if (!path.is(Kind::kString)) return get_item(item, path);
  for (const Value& part : get_attribute(path, "split").call({{"."}}).iterate()) {
    const std::string& name = part.text();
    const bool is_index = !name.empty() && name.find_first_not_of("0123456789") == std::string::npos;
    item = get_item(item, is_index ? apply_filter("int", part, {}) : part);
  }
  return item;
}

/// Pairs each item with the key that it is sorted or compared by.
Entries keyed(const Items& items, const Value& case_sensitive, const Value& path) {
  if (path.is(Kind::kString) && path.text().contains(',')) unsupported("sorting by several attributes");
  Entries entries;
  for (const Value& item : items) {
    const Value key = follow(item, path);
    entries.emplace_back(key.is(Kind::kString) && !case_sensitive.truthy() ? Value(lower(key.text())) : key, item);
  }
  return entries;
}

Items sorted(Entries entries, bool reverse) {
  std::ranges::stable_sort(
      entries, [&](const auto& a, const auto& b) { return reverse ? less(b.first, a.first) : less(a.first, b.first); });
  Items items;
  for (auto& entry : entries) items.push_back(std::move(entry.second));
  return items;
}

Value sort(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"reverse", "case_sensitive", "attribute"});
  return sorted(keyed(subject.iterate(), bound[1], bound[2]), bound[0].truthy());
}

Value dictsort(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"case_sensitive", "by", "reverse"});
  return sorted(keyed(pairs_of(subject), bound[0], int64_t{bound[1] == Value("value")}), bound[2].truthy());
}

template <bool kLargest>
Value extreme(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"case_sensitive", "attribute"});
  const Items items = sorted(keyed(subject.iterate(), bound[0], bound[1]), kLargest);
  return items.empty() ? Value::undefined("the sequence is empty") : items.front();
}

Value unique(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"case_sensitive", "attribute"});
  std::set<std::string> seen;
  Items items;
  for (const auto& [key, item] : keyed(subject.iterate(), bound[0], bound[1])) {
    if (key.is(Kind::kList) || key.is(Kind::kDict)) key.cannot("make a key of");
    if (seen.insert(to_repr(key.is_number() ? Value(key.real()) : key.with_markup(false))).second)
      items.push_back(item);
  }
  return {std::move(items), Kind::kGenerator};
}

/// The arguments after the first `count` positional ones.
Arguments rest_of(const Arguments& arguments, size_t count) {
  if (arguments.positional.size() < count) fail("a filter has too few arguments");
  return {Items(arguments.positional.begin() + static_cast<ptrdiff_t>(count), arguments.positional.end()),
          arguments.named};
}

/// `map` and `select` take any false value, None included, as empty.
Items iterate_if_true(const Value& subject) { return subject.truthy() ? subject.iterate() : Items(); }

template <bool kKeep, bool kByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  const Arguments test = rest_of(arguments, kByAttribute ? 1 : 0);
  Items items;
  for (const Value& item : iterate_if_true(subject)) {
    const Value tested = kByAttribute ? follow(item, arguments.positional[0]) : item;
    const bool passes =
        test.positional.empty() ? tested.truthy() : apply_test(test.positional[0].text(), tested, rest_of(test, 1));
    if (passes == kKeep) items.push_back(item);
  }
  return {std::move(items), Kind::kGenerator};
}

Value map(const Value& subject, const Arguments& arguments) {
  Items items = iterate_if_true(subject);
  uint64_t weight = 0;
  for (Value& item : items) {
    if (arguments.positional.empty()) {
      const Items bound = arguments.bind({"attribute", "default"});
      item = follow(item, bound[0]);
      if (given(bound[1])) item = or_else(item, bound[1]);
    } else {
      item = apply_filter(arguments.positional[0].text(), item, rest_of(arguments, 1));
    }
    check_size(weight += item.weight());
  }
  return {std::move(items), Kind::kGenerator};
}

Value join(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"d", "attribute"});
  Items parts = subject.iterate();
  for (Value& part : parts) part = to_text(follow(part, bound[1]));
  return get_attribute(to_text(bound[0]), "join").call({{Value(std::move(parts))}});
}

Value sum(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"attribute", "start"});
  Value total = or_else(bound[1], int64_t{0});
  for (const Value& item : subject.iterate()) total = calculate("+", total, follow(item, bound[0]));
  return total;
}

Value with_default(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"default_value", "boolean"});
  const bool absent = subject.is(Kind::kUndefined) || (bound[1].truthy() && !subject.truthy());
  return !absent ? subject : arguments.positional.empty() ? or_else(bound[0], "") : bound[0];
}

Value indent(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"width", "first", "blank"});
  const Value margin = bound[0].is(Kind::kString) ? bound[0] : calculate("*", " ", or_else(bound[0], int64_t{4}));
  std::string out;
  bool first = true;
  for (const Value& line : split_lines(subject.text() + "\n")) {
    if (!first) out += '\n';
    if (first ? bound[1].truthy() : bound[2].truthy() || line.truthy()) out += margin.text();
    check_size((out += line.text()).size());
    first = false;
  }
  return Value(std::move(out)).with_markup(subject.is_markup());
}

std::optional<double> as_real(const Value& subject) {
  if (subject.is_number() || subject.is(Kind::kUndefined)) return subject.real();
  if (!subject.is(Kind::kString)) return std::nullopt;
  std::string_view text = strip(subject.text());
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

Value to_float(const Value& subject, const Arguments& arguments) {
  const auto value = as_real(subject);
  return value ? Value(*value) : or_else(arguments.bind({"default"})[0], 0.0);
}

Value to_int(const Value& subject, const Arguments& arguments) {
  Value otherwise = or_else(arguments.bind({"default"})[0], int64_t{0});
  if (subject.is_integral()) return subject.integer();
  const auto value = as_real(subject);
  if (!value || !std::isfinite(*value)) return otherwise;
  if (std::abs(*value) >= 0x1p53) unsupported("converting so large a number to an integer");
  return static_cast<int64_t>(*value);
}

Value replace_filter(const Value& subject, const Arguments& arguments) {
  const Items bound = arguments.bind({"old", "new", "count"});
  return replace(to_text(subject), to_text(bound[0]), to_text(bound[1]), given(bound[2]) ? bound[2].integer() : -1);
}

Value trim(const Value& subject, const Arguments& arguments) {
  return Value(strip(to_text(subject), arguments.bind({"chars"})[0])).with_markup(subject.is_markup());
}

std::string title(std::string_view text) {
  std::string out;
  for (size_t at = 0; !text.empty();) {
    const auto [code, bytes] = unicode::first(text.substr(at));
    at += bytes;
    if (at < text.size() && !is_python_space(code) && std::u32string_view(U"-({[<").find(code) == std::string::npos)
      continue;
    const size_t initial = unicode::first(text).bytes;
    out += upper(text.substr(0, initial)) + lower(text.substr(initial, at - initial));
    text.remove_prefix(std::exchange(at, 0));
  }
  return out;
}

Value first(const Value& subject) {
  const Items items = subject.iterate(1);
  return items.empty() ? Value::undefined("the sequence is empty") : items.front();
}

Value reverse(const Value& subject) {
  if (subject.is(Kind::kString)) return get_slice(subject, Value::none(), Value::none(), int64_t{-1});
  const Items items = subject.iterate();
  return {Items(items.rbegin(), items.rend()), subject.is(Kind::kGenerator) ? Kind::kList : Kind::kGenerator};
}

Value last(const Value& subject) {
  if (subject.is(Kind::kGenerator)) subject.cannot("take the last item of");
  return first(reverse(subject));
}

Value length(const Value& subject) { return subject.length(); }
Value list(const Value& subject) { return subject.iterate(); }
Value items(const Value& subject) {
  return {subject.is(Kind::kUndefined) ? Items() : pairs_of(subject), Kind::kGenerator};
}
Value safe(const Value& subject) { return Value(to_text(subject)).with_markup(true); }
Value string(const Value& subject) { return Value(to_text(subject)).with_markup(subject.is_markup()); }
Value absolute(const Value& subject) { return calculate("*", subject, int64_t{std::signbit(subject.real()) ? -1 : 1}); }

template <std::string (*kChange)(std::string_view)>
Value change_case(const Value& subject) {
  return Value(kChange(to_text(subject))).with_markup(subject.is_markup());
}

template <Value (*kFilter)(const Value&)>
Value plain(const Value& subject, const Arguments& arguments) {
  arguments.bind({});
  return kFilter(subject);
}

}  // namespace

Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments) {
  static const std::map<std::string_view, Filter> filters = {
      {"abs", plain<absolute>},
      {"capitalize", plain<change_case<capitalize>>},
      {"count", plain<length>},
      {"d", with_default},
      {"default", with_default},
      {"dictsort", dictsort},
      {"e", plain<escape_html>},
      {"escape", plain<escape_html>},
      {"first", plain<first>},
      {"float", to_float},
      {"format",
       [](const Value& v, const Arguments& a) { return calculate("%", string(v), {a.positional, Kind::kTuple}); }},
      {"indent", indent},
      {"int", to_int},
      {"items", plain<items>},
      {"join", join},
      {"last", plain<last>},
      {"length", plain<length>},
      {"list", plain<list>},
      {"lower", plain<change_case<lower>>},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"replace", replace_filter},
      {"reverse", plain<reverse>},
      {"safe", plain<safe>},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"string", plain<string>},
      {"sum", sum},
      {"title", plain<change_case<title>>},
      {"tojson", [](const Value& v, const Arguments& a) -> Value { return to_json_text(v, a); }},
      {"trim", trim},
      {"unique", unique},
      {"upper", plain<change_case<upper>>},
  };
  const auto found = filters.find(name);
  if (found == filters.end()) unsupported("the filter '" + name + "'");
  return found->second(subject, arguments);
}

}  // namespace lfm::jinja
