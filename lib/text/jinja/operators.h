// Jinja's operators, and its access to attributes and items.
#pragma once

#include <string>
#include <string_view>

#include "lib/text/jinja/value.h"

namespace lfm::jinja {

/// `+ - * / // % ** ~`
Value calculate(std::string_view operation, const Value& left, const Value& right);
/// `== != < <= > >= in` and `not in`
bool compare(std::string_view operation, const Value& left, const Value& right);

/// `object.name`: a method comes before a key.
Value get_attribute(const Value& object, const std::string& name);
/// `object[key]`: a key comes before a method.
Value get_item(const Value& object, const Value& key);
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

/// A dict's (key, value) tuples.
Items pairs_of(const Value& dict);

}  // namespace lfm::jinja
