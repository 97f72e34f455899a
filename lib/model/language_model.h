// A model opened for text alone.
#pragma once

#include "lib/model/model.h"

namespace lfm {

/// As `describe_model`, except that a vision tower with an error is left out, with a warning. Throws the first error.
Model describe_language_model(const Checkpoint& checkpoint, Findings& findings);

}  // namespace lfm
