#include "tools/convert_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/ledger/ledger.h"
#include "quant/codec.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

int64_t weights_in(const Artifact& artifact) {
  int64_t count = 0;
  for (const PlannedTensor& tensor : artifact.tensors) count += tensor.source.tensor.elements();
  return count;
}

}  // namespace

Json describe(const Artifact& artifact, uint64_t bytes, bool list_tensors) {
  Json output = {{"path", artifact.path.string()},
                 {"type", artifact.type},
                 {"bytes", bytes},
                 {"tensor_count", artifact.tensors.size()},
                 {"tensor_bytes", artifact.tensor_bytes()},
                 {"bits_per_weight",
                  bits_per_weight(static_cast<int64_t>(std::min(bytes, artifact.tensor_bytes())), weights_in(artifact))
                      .value_or(0)}};
  for (const PlannedTensor& planned : artifact.tensors) {
    if (!list_tensors) break;
    const Tensor tensor = planned.output();
    output["tensors"].push_back({{"name", tensor.name},
                                 {"type", name_of(tensor.type)},
                                 {"wanted", name_of(planned.wanted)},
                                 {"shape", tensor.shape},
                                 {"bytes", tensor.bytes}});
  }
  return output;
}

void print_plan(const Artifact& artifact, bool list_tensors) {
  struct Group {
    int64_t tensors = 0, weights = 0;
    uint64_t bytes = 0;
  };
  std::map<std::pair<Type, Type>, Group> groups;
  std::vector<std::vector<std::string>> each;
  const auto fallback = [](Type type, Type wanted) {
    return type == wanted ? "" : fmt::format("rows do not fit {}", name_of(wanted));
  };
  for (const PlannedTensor& planned : artifact.tensors) {
    const Tensor tensor = planned.output();
    Group& group = groups[{tensor.type, planned.wanted}];
    group = {group.tensors + 1, group.weights + tensor.elements(), group.bytes + tensor.bytes};
    each.push_back({tensor.name, to_string(tensor.shape), std::string(name_of(tensor.type)),
                    fallback(tensor.type, planned.wanted)});
  }
  if (list_tensors) print_table(each, "llll");
  std::vector<std::vector<std::string>> rows = {{"type", "tensors", "weights", "bytes"}};
  for (const auto& [types, group] : groups) {
    rows.push_back({std::string(name_of(types.first)), grouped(group.tensors), grouped(group.weights),
                    grouped(static_cast<int64_t>(group.bytes)), fallback(types.first, types.second)});
  }
  rows.push_back({"all", grouped(std::ssize(artifact.tensors)), grouped(weights_in(artifact)),
                  grouped(static_cast<int64_t>(artifact.tensor_bytes()))});
  print_table(rows, "lrrrl");
}

void warn_of_requantizing(const std::vector<Artifact>& artifacts, bool calibrated) {
  const auto is_requantized = [&](const PlannedTensor& tensor) {
    // Calibration has rounded the matrices already, so the plan only copies them.
    if (calibrated && is_quantizable(tensor.source.role))
      return !is_plain_float(tensor.source.stored) && is_quantized(tensor.encoding.type);
    return tensor.is_requantized();
  };
  for (const Artifact& artifact : artifacts) {
    if (std::ranges::none_of(artifact.tensors, is_requantized)) continue;
    return print_warning(
        "the source is already quantized, so quality is lost twice. Convert from the original weights if you have "
        "them.");
  }
}

void warn_of_unused_imatrix(const std::vector<Artifact>& artifacts) {
  std::vector<std::pair<std::string, bool>> outputs;
  for (const Artifact& artifact : artifacts) {
    if (!artifact.is_companion) outputs.emplace_back(artifact.type, false);
    outputs.back().second |= std::ranges::any_of(artifact.tensors, [](const PlannedTensor& tensor) {
      return !tensor.is_copied() && is_searched(tensor.encoding);
    });
  }
  for (const auto& [type, uses_it] : outputs) {
    if (uses_it) continue;
    print_warning(fmt::format(
        "--imatrix has no effect on the {} output, since none of its tensors is rounded by a search for scales. Leave "
        "it out, or choose a type such as q4_k_m.",
        type));
  }
}

void print_types_by_role(const Artifact& artifact) {
  struct Row {
    std::string name;
    std::map<std::pair<double, Type>, int> counts;  ///< By bits per value.
  };
  std::map<Role, Row> roles;
  for (const PlannedTensor& planned : artifact.tensors) {
    if (!is_quantizable(planned.source.role)) continue;
    Row& row = roles[planned.source.role];
    if (row.name.empty()) row.name = planned.source.tensor.name;
    if (const size_t at = row.name.find(fmt::format(".{}.", planned.source.layer));
        row.counts.empty() && at != std::string::npos)
      row.name.erase(0, row.name.find('.', at + 1) + 1);
    ++row.counts[{bits_per_value(planned.encoding.type), planned.encoding.type}];
  }
  std::vector<std::vector<std::string>> rows;
  for (const auto& [role, row] : roles) {
    std::vector<std::string> parts;
    parts.reserve(row.counts.size());
    for (const auto& [key, count] : row.counts) parts.push_back(fmt::format("{} {}", count, name_of(key.second)));
    rows.push_back({row.name, fmt::format("{}", fmt::join(parts, ", "))});
  }
  print_line();
  print_table(rows, "ll");
}

Json calibration_json(const CalibrationReport& report) {
  const Coverage& coverage = report.coverage;
  Json json = {{"tokens", report.tokens},
               {"survey_seconds", report.survey_seconds},
               {"fit_seconds", report.fit_seconds},
               {"experts", nullptr}};
  if (coverage.experts > 0) {
    json["experts"] = {{"count", coverage.experts},
                       {"unseen", coverage.unseen},
                       {"thin", coverage.thin},
                       {"fewest_tokens", coverage.fewest_tokens}};
  }
  return json;
}

void print_calibration(const CalibrationReport& report) {
  print_line(fmt::format("Calibrated on {} tokens: {:.1f} s to survey, {:.1f} s to fit.", grouped(report.tokens),
                         report.survey_seconds, report.fit_seconds));
  const Coverage& coverage = report.coverage;
  if (coverage.experts == 0) return;
  print_line(fmt::format("Of {} experts, {} saw too few tokens to gain much, and {} none. The fewest was {}.",
                         grouped(coverage.experts), grouped(coverage.thin), grouped(coverage.unseen),
                         grouped(coverage.fewest_tokens)));
}

}  // namespace lfm::cli
