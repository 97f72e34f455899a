// Problems found in a model, gathered so that one pass can report them all.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/outage.h"

namespace lfm {

enum class Severity { Note, Warning, Error };

struct Finding {
  std::string id;  ///< Stable, for scripts: "missing-shard".
  Severity severity;
  std::string where, cause, fix;  ///< As in `Error`.
};

struct Findings {
  std::vector<Finding> all;

  void add(std::string id, Severity severity, std::string where, std::string cause, std::string fix) {
    all.push_back({std::move(id), severity, std::move(where), std::move(cause), std::move(fix)});
  }

  /// Runs `action`. An `Error` from it, but for an `Outage`, becomes a finding, and the result false.
  template <class Action>
  bool attempt(const std::string& id, const Action& action) {
    try {
      action();
      return true;
    } catch (const Outage&) {
      throw;
    } catch (const Error& error) {
      add(id, Severity::Error, error.where(), error.cause(), error.fix());
      return false;
    }
  }

  const Finding* first_error() const {
    for (const Finding& finding : all) {
      if (finding.severity == Severity::Error) return &finding;
    }
    return nullptr;
  }

  void throw_first_error() const {
    if (const Finding* error = first_error()) throw Error(error->where, error->cause, error->fix);
  }
};

}  // namespace lfm
