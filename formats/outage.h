#pragma once

#include "formats/error.h"

namespace lfm {

/// A file is out of reach, or the GPU has failed. That says nothing about the model, so it never becomes a finding.
class Outage : public Error {
 public:
  using Error::Error;
};

}  // namespace lfm
