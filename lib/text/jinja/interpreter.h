// Runs a template.
#pragma once

#include <string>
#include <string_view>

#include "lib/text/jinja/value.h"

namespace lfm::jinja {

/// Throws `Failure` or `Refusal`.
std::string render(std::string_view source, const Entries& variables);

}  // namespace lfm::jinja
