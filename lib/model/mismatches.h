// Errors in binding tensors, counted so that one wrong setting gives one finding.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "lib/model/findings.h"

namespace lfm {

class Mismatches {
 public:
  /// Of those with the same id and topic, the first is kept.
  void add(Finding finding, const std::string& topic = "") {
    Kind& kind = kinds_[finding.id + topic];
    if (kind.count++ == 0) kind.first = std::move(finding);
  }

  bool empty() const { return kinds_.empty(); }

  void report(Findings& findings) const {
    for (const auto& [key, kind] : kinds_) {
      Finding& finding = findings.all.emplace_back(kind.first);
      if (kind.count > 1) finding.cause += " (and " + std::to_string(kind.count - 1) + " more like it)";
    }
  }

 private:
  struct Kind {
    Finding first;
    int64_t count = 0;
  };
  std::map<std::string, Kind> kinds_;
};

}  // namespace lfm
