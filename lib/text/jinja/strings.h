// Python's string operations, on UTF-8.
#pragma once

#include <string>
#include <string_view>

#include "lib/text/jinja/value.h"

namespace lfm::jinja {

/// `str.isspace`, which is a little wider than Unicode's White_Space.
bool is_python_space(char32_t code);

/// The offset of the first or last `wanted` in `text`, or `npos`. Unlike `find`, it pays for its work.
size_t search(std::string_view text, std::string_view wanted, bool from_right = false);

/// These remove white space, or any of `characters` if that is given.
std::string_view strip_left(std::string_view text, const Value& characters = {});
std::string_view strip_right(std::string_view text, const Value& characters = {});
std::string_view strip(std::string_view text, const Value& characters = {});

std::string lower(std::string_view text);
std::string upper(std::string_view text);
std::string capitalize(std::string_view text);

/// A negative `count` replaces all.
std::string replace(std::string_view text, std::string_view old_text, std::string_view new_text, int64_t count);
Items split_lines(std::string_view text);

/// The bound method, or nothing if strings have no attribute of that name.
std::optional<Value> string_method(const Value& self, const std::string& name);

}  // namespace lfm::jinja
