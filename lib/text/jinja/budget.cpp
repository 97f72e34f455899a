#include "lib/text/jinja/budget.h"

#include <optional>

#include "formats/limits.h"
#include "lib/text/jinja/value.h"

namespace lfm::jinja {
namespace {

/// Copying or comparing this many takes about as long as a step of the interpreter.
constexpr uint64_t kBytesPerStep = 256;

thread_local std::optional<uint64_t> spent_bytes;

}  // namespace

Budget::Budget() { spent_bytes = 0; }

Budget::~Budget() { spent_bytes.reset(); }

void spend_steps(uint64_t steps) { spend_bytes(steps * kBytesPerStep); }

void spend_bytes(uint64_t bytes) {
  if (!spent_bytes) return;
  *spent_bytes += bytes;
  if (*spent_bytes > limits::kTemplateSteps * kBytesPerStep) fail("the template takes too many steps");
}

}  // namespace lfm::jinja
