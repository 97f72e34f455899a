// For the commands that build JSON reports.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "formats/json.h"

namespace lfm::cli {

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace lfm::cli
