// Small JSON documents such as configs. Sources that look inside a `Json` include <nlohmann/json.hpp> themselves.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lfm {

/// Keeps the order of keys, so a lookup is linear: large documents go through simdjson instead.
using Json = nlohmann::ordered_json;

/// Parses a document whose top level is an object. Accepts a byte order mark, and both ways in which Python writes a
/// number that is not finite: bare `Infinity`, `-Infinity` or `NaN`, and `{"__float__": "Infinity"}`.
Json parse_json_object(std::string_view text, const std::string& where);

/// Never fails: bytes that are not UTF-8 become U+FFFD. A negative `indent` gives one line.
std::string dump_json(const Json& value, int indent = -1);

/// `text` without a leading UTF-8 byte order mark.
std::string_view without_bom(std::string_view text);

}  // namespace lfm
