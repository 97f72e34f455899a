#include "lib/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "lib/text/jinja/printing.h"
#include "lib/text/jinja/strings.h"

namespace lfm::jinja {
namespace {

bool is_list_or_tuple(const Value& value) { return value.is(Kind::kList) || value.is(Kind::kTuple); }
bool is_indexable(const Value& value) { return value.kind() >= Kind::kString && value.kind() <= Kind::kRange; }

Value calculate_integers(std::string_view operation, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflow = false;
  if (operation == "+") {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (operation == "-") {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (operation == "*") {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (operation == "**") {
    result = 1;
    // Past 64 factors, any base but 0, 1 and -1 has overflowed, and those depend only on the parity.
    for (int64_t i = std::min(right, 64 + right % 2); i > 0; --i)
      overflow |= __builtin_mul_overflow(result, left, &result);
  } else if (overflow = left == INT64_MIN && right == -1; !overflow) {
    const bool rounds_down = left % right != 0 && (left < 0) != (right < 0);
    result = operation == "//" ? left / right - (rounds_down ? 1 : 0) : left % right + (rounds_down ? right : 0);
  }
  if (overflow) unsupported("an integer of more than 64 bits");
  return result;
}

Value calculate_numbers(std::string_view operation, const Value& left, const Value& right) {
  const double a = left.real(), b = right.real();
  if (b == 0 && (operation[0] == '/' || operation == "%")) fail("division by zero");
  if (left.is_integral() && right.is_integral() && operation != "/" && (operation != "**" || b >= 0)) {
    return calculate_integers(operation, left.integer(), right.integer());
  }
  if (operation == "+") return a + b;
  if (operation == "-") return a - b;
  if (operation == "*") return a * b;
  if (operation == "/") return a / b;
  if (operation == "**") return std::pow(a, b);
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return operation == "%" ? std::copysign(rest, b) : std::round((a - rest) / b);
}

Value add(const Value& left, const Value& right) {
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    if (!left.is_markup() && !right.is_markup()) return left.text() + right.text();
    return Value(escape_html(left).text() + escape_html(right).text()).with_markup(true);
  }
  if (!is_list_or_tuple(left) || left.kind() != right.kind()) {
    (left.is(Kind::kUndefined) ? left : right).cannot("add a " + left.type_name() + " and");
  }
  Items items = left.items();
  items.append_range(right.items());
  return {std::move(items), left.kind()};
}

Value repeat(const Value& unit, int64_t times) {
  if (!unit.is(Kind::kString) && !is_list_or_tuple(unit)) unit.cannot("multiply");
  if (!unit.truthy() || times < 0) times = 0;
  check_size(times);
  check_size(times * (unit.is(Kind::kString) ? unit.text().size() : unit.weight()));
  if (unit.is(Kind::kString)) {
    std::string text;
    while (times-- > 0) text += unit.text();
    return Value(std::move(text)).with_markup(unit.is_markup());
  }
  Items items;
  while (times-- > 0) items.append_range(unit.items());
  return {std::move(items), unit.kind()};
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::kString)) return search(container.text(), item.text()) != std::string::npos;
  if (container.is(Kind::kDict) && (item.is(Kind::kList) || item.is(Kind::kDict))) item.cannot("make a key of");
  const Items items = container.iterate();
  return std::find(items.begin(), items.end(), item) != items.end();
}

bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::contains(names, name);
}

Value call_dict_method(const Value& dict, const std::string& name, const Arguments& arguments) {
  if (name == "get") {
    const Items bound = arguments.bind({"key", "default"});
    const Value* found = find(dict.entries(), bound[0]);
    return found != nullptr ? *found : arguments.positional.size() > 1 ? bound[1] : Value::none();
  }
  arguments.bind({});
  if (name == "copy") return dict;
  if (name == "items") return {pairs_of(dict), Kind::kView};
  Items items;
  for (const auto& [key, value] : dict.entries()) items.push_back(name == "keys" ? key : value);
  return {std::move(items), Kind::kView};
}

/// What Python's `getattr` finds, as transformers' sandbox passes it on.
std::optional<Value> own_attribute(const Value& object, const std::string& name) {
  if (object.is(Kind::kUndefined)) object.cannot("look into");
  if (object.is(Kind::kString)) return string_method(object, name);
  if (object.is(Kind::kNamespace) || object.is(Kind::kLoop)) {
    const Value* found = find_name(object.is(Kind::kLoop) ? object.entries() : object.attributes(), name);
    if (found != nullptr) return *found;
  }
  if (object.is(Kind::kDict) && is_one_of(name, {"get", "items", "keys", "values", "copy"})) {
    return Value::function([object, name](const Arguments& given) { return call_dict_method(object, name, given); },
                           object);
  }
  if ((object.is(Kind::kDict) && is_one_of(name, {"clear", "pop", "popitem", "setdefault", "update"})) ||
      (object.is(Kind::kList) &&
       is_one_of(name, {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"}))) {
    return Value::undefined("transformers does not let a template change a " + object.type_name() + " with '" + name +
                            "'");
  }
  if ((is_list_or_tuple(object) && is_one_of(name, {"count", "index", "copy"})) ||
      (object.is(Kind::kLoop) && is_one_of(name, {"cycle", "changed"}))) {
    unsupported("the " + object.type_name() + " method '" + name + "'");
  }
  return std::nullopt;
}

Value missing(const Value& object, const Value& key) {
  return Value::undefined("a " + object.type_name() + " has no " + to_repr(key));
}

}  // namespace

Value calculate(std::string_view operation, const Value& left, const Value& right) {
  if (operation == "~") return to_text(left) + to_text(right);
  if (left.is_number() && right.is_number()) return calculate_numbers(operation, left, right);
  if (operation == "+") return add(left, right);
  if (operation == "*") return left.is_integral() ? repeat(right, left.integer()) : repeat(left, right.integer());
  if (operation == "%" && left.is(Kind::kString) && !left.is_markup()) {
    return percent_format(left.text(), right.is(Kind::kTuple) ? right.items() : Items{right});
  }
  (left.is_number() ? right : left).cannot("apply '" + std::string(operation) + "' to");
}

bool compare(std::string_view operation, const Value& left, const Value& right) {
  if (operation == "==" || operation == "!=") return (left == right) == (operation == "==");
  if (operation.ends_with("in")) return contains(right, left) == (operation == "in");
  const bool strictly = operation[0] == '<' ? less(left, right) : less(right, left);
  return strictly || (operation.ends_with('=') && left == right);
}

Value get_attribute(const Value& object, const std::string& name) {
  if (auto own = own_attribute(object, name)) return *std::move(own);
  const Value* found = object.is(Kind::kDict) ? find_name(object.entries(), name) : nullptr;
  return found != nullptr ? *found : missing(object, name);
}

Value get_item(const Value& object, const Value& key) {
  if (object.is(Kind::kUndefined)) object.cannot("look into");
  if (const Value* found = object.is(Kind::kDict) ? find(object.entries(), key) : nullptr) return *found;
  if (key.is(Kind::kString)) return get_attribute(object, key.text());
  if (!is_indexable(object) || !key.is_integral()) return missing(object, key);
  const int64_t length = object.length(), index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return missing(object, key);
  return object.is(Kind::kString) ? object.iterate(index + 1).back().with_markup(object.is_markup())
                                  : object.items()[index];
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!is_indexable(object)) object.cannot("slice");
  const int64_t length = object.length();
  const int64_t stride = given(step) ? std::clamp(step.integer(), -length - 1, length + 1) : 1;
  if (stride == 0) fail("the step of a slice is zero");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t otherwise) {
    if (bound.is(Kind::kNone)) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t from = resolve(start, stride > 0 ? lowest : highest), to = resolve(stop, stride > 0 ? highest : lowest);
  const Items all = object.iterate();
  Items chosen;
  for (int64_t i = from; stride > 0 ? i < to : i > to; i += stride) chosen.push_back(all[i]);
  if (!object.is(Kind::kString)) return {std::move(chosen), object.kind()};
  std::string text;
  for (const Value& character : chosen) text += character.text();
  return Value(std::move(text)).with_markup(object.is_markup());
}

Items pairs_of(const Value& dict) {
  Items pairs;
  for (const auto& [key, value] : dict.entries()) pairs.emplace_back(Items{key, value}, Kind::kTuple);
  return pairs;
}

}  // namespace lfm::jinja
