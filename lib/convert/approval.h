// Verifies finished outputs before they get their names.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "lib/convert/sink.h"
#include "lib/verify/verify.h"

namespace lfm {

/// One result for each model: a split GGUF counts once. A bundle that passes gets the record of it.
std::vector<Verification> verify_outputs(std::span<const Artifact> artifacts, std::deque<Sink>& sinks,
                                         Verifier& verifier);

}  // namespace lfm
