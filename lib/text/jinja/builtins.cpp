#include "lib/text/jinja/builtins.h"

#include <algorithm>
#include <ctime>
#include <map>

#include "lib/text/jinja/operators.h"

namespace lfm::jinja {
namespace {

std::optional<bool> test_type(const std::string& name, const Value& value) {
  static const std::map<std::string_view, Kind> kinds = {
      {"boolean", Kind::kBool}, {"float", Kind::kFloat},   {"integer", Kind::kInt},        {"mapping", Kind::kDict},
      {"none", Kind::kNone},    {"string", Kind::kString}, {"undefined", Kind::kUndefined}};
  if (const auto found = kinds.find(name); found != kinds.end()) return value.is(found->second);
  if (name == "defined") return !value.is(Kind::kUndefined);
  if (name == "number") return value.is_number();
  if (name == "escaped") return value.is_markup();
  if (name == "true" || name == "false") return value.is(Kind::kBool) && value.truthy() == (name == "true");
  if (name == "even" || name == "odd") return calculate("%", value, int64_t{2}) == Value(name == "odd");
  // Jinja's Undefined has the methods of a sequence and of a function, so it passes these three.
  const bool undefined = value.is(Kind::kUndefined), dict = value.is(Kind::kDict);
  if (name == "callable") return undefined || value.is(Kind::kFunction) || value.is(Kind::kLoop);
  if (name == "sequence") return undefined || dict || (value.kind() >= Kind::kString && value.kind() <= Kind::kRange);
  if (name == "iterable")
    return undefined || dict || value.is(Kind::kString) || value.has_items() || value.is(Kind::kLoop);
  return std::nullopt;
}

Value range(const Arguments& arguments) {
  constexpr size_t kLongest = 100'000;  // That of Jinja's sandbox.
  const Items bound = arguments.bind({"start", "stop", "step"});
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = bound[has_start ? 1 : 0].integer(), step = given(bound[2]) ? bound[2].integer() : 1;
  if (step == 0) fail("the step of a range is zero");
  Items items;
  for (int64_t i = has_start ? bound[0].integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kLongest) fail("a range is too long");
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return {std::move(items), Kind::kRange};
}

Value raise_exception(const Arguments& arguments) {
  const Value message = calculate("~", arguments.bind({"message"})[0], "");
  throw Refusal(message.text());
}

Value strftime_now(const Arguments& arguments) {
  const std::string format = arguments.bind({"format"})[0].text() + " ";  // So that no result is empty.
  if (format.contains("%f")) unsupported("the time format %f");
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  char text[1024];
  const size_t size = std::strftime(text, sizeof text, format.c_str(), &local);
  if (size == 0) fail("the time format is too long");
  return std::string(text, size - 1);
}

}  // namespace

bool apply_test(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (const auto result = test_type(name, subject)) {
    arguments.bind({});
    return *result;
  }
  static const std::map<std::string_view, std::string_view> comparisons = {
      {"==", "=="},         {"eq", "=="},      {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"<", "<"},
      {"lt", "<"},          {"lessthan", "<"}, {"<=", "<="},      {"le", "<="}, {">", ">"},   {"gt", ">"},
      {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},      {"in", "in"}};
  const Value other = arguments.bind({"other"})[0];
  if (const auto found = comparisons.find(name); found != comparisons.end())
    return compare(found->second, subject, other);
  if (name == "divisibleby") return !calculate("%", subject, other).truthy();
  if (name == "sameas" && (other.is(Kind::kBool) || other.is(Kind::kNone)))
    return subject.is(other.kind()) && subject == other;
  unsupported("the test '" + name + "'");
}

Entries entries_from(const Arguments& arguments) {
  if (arguments.positional.size() > 1) fail("a call has too many arguments");
  Entries entries = arguments.positional.empty() ? Entries() : arguments.positional[0].entries();
  for (const auto& [key, value] : arguments.named) assign(entries, key, value);
  return entries;
}

Entries global_functions() {
  Entries functions = {{"dict", Value::function([](const Arguments& given) { return Value(entries_from(given)); })},
                       {"range", Value::function(range)},
                       {"raise_exception", Value::function(raise_exception)},
                       {"strftime_now", Value::function(strftime_now)}};
  for (const std::string name : {"cycler", "joiner", "lipsum"}) {
    functions.emplace_back(
        name, Value::function([name](const Arguments&) -> Value { unsupported("the function '" + name + "'"); }));
  }
  return functions;
}

}  // namespace lfm::jinja
