// The three forms in which `verify` and `convert --verify` show their results.
#pragma once

#include <span>
#include <string>

#include "formats/json.h"
#include "lib/verify/report.h"

namespace lfm::cli {

Json verification_json(const Verification& result);
/// Several results end in a table.
void print_verifications(std::span<const Verification> results);
std::string verification_html(std::span<const Verification> results);

}  // namespace lfm::cli
