// Errors in binding tensors, counted so that one wrong setting gives one finding.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "lib/model/findings.h"
#include "quant/types.h"

namespace lfm {

class Mismatches {
 public:
  explicit Mismatches(std::string where) : where_(std::move(where)) {}

  /// Of those with the same id and topic, the first is kept.
  void add(const std::string& id, std::string cause, std::string fix, const std::string& topic = "") {
    Kind& kind = kinds_[id + topic];
    if (kind.count++ == 0) kind.first = {id, Severity::Error, where_, std::move(cause), std::move(fix)};
  }

  void add_missing(const std::string& name) {
    add("missing-tensor", "tensor " + name + " is missing", "Download the model again, or correct its config");
  }

  void add_unknown(const std::string& name, std::string_view model_type) {
    add("unknown-tensor", fmt::format("tensor {} has no place in this {} model", name, model_type),
        "Correct the config, merge any adapter, or remove the tensor if it is not needed");
  }

  void add_packed(const std::string& name, Type type) {
    add("packed-tensor",
        fmt::format("tensor {} has the type {}, which does not hold plain weights", name, name_of(type)),
        "Start from the model's unquantized weights");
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
  std::string where_;
  std::map<std::string, Kind> kinds_;
};

}  // namespace lfm
