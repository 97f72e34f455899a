// Values as text, the way Python writes them.
#pragma once

#include <string>

#include "lib/text/jinja/value.h"

namespace lfm::jinja {

/// `str(value)`
std::string to_text(const Value& value);
/// `repr(value)`
std::string to_repr(const Value& value);
/// `json.dumps`, with the parameters of transformers' `tojson`.
std::string to_json_text(const Value& value, const Arguments& arguments);
/// `markupsafe.escape`
Value escape_html(const Value& value);
/// `pattern % values`, for plain `%s`, `%r` and `%d`.
std::string percent_format(const std::string& pattern, const Items& values);
/// `pattern.format(...)`, for fields without a format specification.
std::string brace_format(const std::string& pattern, const Arguments& arguments);

}  // namespace lfm::jinja
