#include "lib/text/jinja/value.h"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/limits.h"
#include "lib/text/jinja/budget.h"
#include "lib/text/unicode.h"

namespace lfm::jinja {

namespace {

void spend_on_comparing(const Value& left, const Value& right) {
  spend_bytes(sizeof(Value) + (left.is(Kind::kString) ? std::min(left.weight(), right.weight()) : 0));
}

}  // namespace

using Text = std::shared_ptr<const std::string>;

struct Value::List {
  Items items;
  size_t consumed = 0;  // Of a generator.
};

void fail(const std::string& cause) { throw Failure(cause); }

void unsupported(const std::string& what) { fail(what + " is not supported"); }

void check_size(uint64_t bytes) {
  if (bytes > limits::kTemplateBytes) fail("the output or a value grows too large");
}

Value::Value(std::string text) : kind_(Kind::kString), weight_(8 + text.size()) {
  check_size(weight_);
  spend_bytes(weight_);
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(Items items, Kind kind) : kind_(kind) {
  for (const Value& item : items) contain(item);
  data_ = std::make_shared<List>(List{std::move(items)});
}

Value::Value(Entries entries, Kind kind) : kind_(kind) {
  for (const auto& [key, value] : entries) {
    contain(key);
    contain(value);
  }
  data_ = std::make_shared<const Entries>(std::move(entries));
}

void Value::contain(const Value& part) {
  // Bounding both here bounds every later walk over the value, its destruction included.
  weight_ += sizeof(Value) + part.weight_;
  depth_ = std::max(depth_, part.depth_ + 1);
  check_size(weight_);
  spend_bytes(sizeof(Value));
  if (depth_ > limits::kTemplateNesting) fail("a value is nested too deeply");
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::kNone;
  return value;
}

Value Value::undefined(std::string reason) {
  Value value(std::move(reason));
  value.kind_ = Kind::kUndefined;
  return value;
}

Value Value::function(Function body, const Value& captured) {
  Value value;
  value.kind_ = Kind::kFunction;
  value.contain(captured);
  value.data_ = std::make_shared<const Function>(std::move(body));
  return value;
}

Value Value::namespace_at(Entries* attributes) {
  Value value;
  value.kind_ = Kind::kNamespace;
  value.data_ = attributes;
  return value;
}

Value Value::with_markup(bool markup) const {
  Value value = *this;
  value.markup_ = markup;
  return value;
}

std::string Value::type_name() const {
  static constexpr std::array kNames = {"Undefined", "NoneType", "bool",      "int",   "float",
                                        "str",       "list",     "tuple",     "range", "dict view",
                                        "generator", "dict",     "Namespace", "loop",  "function"};
  return kNames.at(std::to_underlying(kind_));
}

void Value::cannot(const std::string& action) const {
  if (const Text* reason = std::get_if<Text>(&data_); reason != nullptr && is(Kind::kUndefined)) fail(**reason);
  fail("cannot " + action + " a value of type " + type_name());
}

int64_t Value::integer() const {
  if (!is_integral()) cannot("make an integer of");
  return std::get<int64_t>(data_);
}

double Value::real() const {
  if (!is_number()) cannot("calculate with");
  return is(Kind::kFloat) ? std::get<double>(data_) : static_cast<double>(integer());
}

const std::string& Value::text() const {
  if (!is(Kind::kString)) cannot("take as text");
  return *std::get<Text>(data_);
}

const Items& Value::items() const {
  if (!has_items()) cannot("take as a list");
  return std::get<std::shared_ptr<List>>(data_)->items;
}

const Entries& Value::entries() const {
  if (!is(Kind::kDict) && !is(Kind::kLoop)) cannot("take as a mapping");
  return *std::get<std::shared_ptr<const Entries>>(data_);
}

Entries& Value::attributes() const {
  if (!is(Kind::kNamespace)) cannot("set an attribute of");
  return *std::get<Entries*>(data_);
}

Value Value::call(const Arguments& arguments) const {
  if (!is(Kind::kFunction)) cannot("call");
  return (*std::get<std::shared_ptr<const Function>>(data_))(arguments);
}

bool Value::truthy() const {
  if (!given(*this)) return false;
  if (is_number()) return real() != 0;
  if (is(Kind::kString)) return !text().empty();
  return is(Kind::kGenerator) || kind_ > Kind::kDict || length() > 0;
}

int64_t Value::length() const {
  if (is(Kind::kUndefined)) return 0;
  if (is(Kind::kString)) {
    spend_bytes(weight_);
    return std::ranges::count_if(text(), [](char byte) { return (byte & 0xC0) != 0x80; });
  }
  if (is(Kind::kDict)) return std::ssize(entries());
  if (!has_items() || is(Kind::kGenerator)) cannot("take the length of");
  return std::ssize(items());
}

Items Value::iterate(size_t most) const {
  Items visited;
  if (has_items()) {
    List& list = *std::get<std::shared_ptr<List>>(data_);
    const auto begin = list.items.begin() + static_cast<ptrdiff_t>(list.consumed);
    visited.assign(begin, begin + static_cast<ptrdiff_t>(std::min(most, list.items.size() - list.consumed)));
    if (is(Kind::kGenerator)) list.consumed += visited.size();
  } else if (is(Kind::kString)) {
    for (std::string_view rest = text(); !rest.empty() && visited.size() < most;) {
      const size_t bytes = unicode::first(rest).bytes;
      visited.emplace_back(rest.substr(0, bytes));
      rest.remove_prefix(bytes);
      check_size(visited.size() * sizeof(Value));
    }
  } else if (is(Kind::kDict)) {
    for (const auto& entry : entries()) {
      if (visited.size() < most) visited.push_back(entry.first);
    }
  } else if (!is(Kind::kUndefined)) {
    cannot("iterate over");
  }
  spend_bytes(visited.size() * sizeof(Value));
  return visited;
}

bool operator==(const Value& left, const Value& right) {
  spend_on_comparing(left, right);
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.kind() != right.kind()) return false;
  switch (left.kind()) {
    case Kind::kUndefined:
    case Kind::kNone:
      return true;
    case Kind::kString:
      return left.text() == right.text();
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kRange:
      return left.items() == right.items();
    case Kind::kDict:
      return left.length() == right.length() && std::ranges::all_of(left.entries(), [&](const auto& entry) {
               const Value* other = find(right.entries(), entry.first);
               return other != nullptr && *other == entry.second;
             });
    case Kind::kNamespace:
      return &left.attributes() == &right.attributes();
    default:
      unsupported("comparing two values of type " + left.type_name());
  }
}

bool less(const Value& left, const Value& right) {
  spend_on_comparing(left, right);
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number()) return left.real() < right.real();
  if (left.is(Kind::kString)) return left.text() < right.text();
  if (left.kind() != right.kind() || (!left.is(Kind::kList) && !left.is(Kind::kTuple))) left.cannot("order");
  const auto [a, b] =
      std::mismatch(left.items().begin(), left.items().end(), right.items().begin(), right.items().end());
  return b != right.items().end() && (a == left.items().end() || less(*a, *b));
}

const Value* find(const Entries& entries, const Value& key) {
  for (const auto& entry : entries) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

const Value* find_name(const Entries& entries, std::string_view key) {
  for (const auto& entry : entries) {
    spend_bytes(sizeof(Value) + key.size());
    if (entry.first.is(Kind::kString) && entry.first.text() == key) return &entry.second;
  }
  return nullptr;
}

void assign(Entries& entries, const Value& key, Value value) {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) key.cannot("make a key of");
  for (auto& entry : entries) {
    if (entry.first == key) {
      entry.second = std::move(value);
      return;
    }
  }
  entries.emplace_back(key, std::move(value));
}

Items Arguments::bind(std::initializer_list<std::string_view> parameters) const {
  if (positional.size() > parameters.size()) fail("a call has too many arguments");
  Items bound = positional;
  bound.resize(parameters.size());
  for (const auto& [name, value] : named) {
    const size_t index = std::ranges::find(parameters, name.text()) - parameters.begin();
    if (index == parameters.size() || index < positional.size()) unsupported("the argument '" + name.text() + "'");
    bound[index] = value;
  }
  return bound;
}

}  // namespace lfm::jinja
