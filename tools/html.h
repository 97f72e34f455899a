// Self-contained pages, in which text from a file stays text.
#pragma once

#include <string>
#include <string_view>

#include "formats/json.h"

namespace lfm::cli {

/// `body` and `script` are the program's own text. Whatever comes from a file goes in `data`, which the script finds
/// under that name and shows through `el(tag, attributes, ...children)`: that makes text nodes of strings.
std::string html_page(std::string_view title, std::string_view body, const Json& data, std::string_view script);

}  // namespace lfm::cli
