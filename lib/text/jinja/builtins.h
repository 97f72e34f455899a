// Filters, tests and global functions: Jinja's own and those that transformers adds.
#pragma once

#include <string>

#include "lib/text/jinja/value.h"

namespace lfm::jinja {

Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments);
bool apply_test(const std::string& name, const Value& subject, const Arguments& arguments);

/// All but `namespace`, which the interpreter provides.
Entries global_functions();
/// What `dict(...)` builds from its arguments.
Entries entries_from(const Arguments& arguments);

}  // namespace lfm::jinja
