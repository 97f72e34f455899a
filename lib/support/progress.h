// How long jobs report, and how they are stopped.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string_view>

namespace lfm {

/// Called from one thread at a time. It may throw `Cancelled`, which ends the job and leaves no output.
using Progress = std::function<void(std::string_view stage, uint64_t done, uint64_t total)>;

struct Cancelled : std::exception {
  const char* what() const noexcept override { return "interrupted"; }
};

}  // namespace lfm
