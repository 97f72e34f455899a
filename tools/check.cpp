#include "lib/check/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tools/command.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

const char* name_of(Severity severity) {
  return severity == Severity::Error ? "error" : severity == Severity::Warning ? "warning" : "note";
}

int64_t count_of(const Findings& findings, Severity severity) {
  return std::ranges::count(findings.all, severity, &Finding::severity);
}

const char* status_of(const Section& section) {
  if (section.findings.first_error()) return "failed";
  if (!section.skipped.empty()) return "skipped";
  return count_of(section.findings, Severity::Warning) > 0 ? "warning" : "passed";
}

Json to_json(const Checked& checked) {
  Json report = {{"source", checked.checkpoint.where},
                 {"passed", !checked.findings().first_error()},
                 {"checks", Json::array()},
                 {"findings", Json::array()},
                 {"settings", Json::array()}};
  for (const Section* section : checked.sections()) {
    report["checks"].push_back({{"name", section->name}, {"status", status_of(*section)}});
    if (!section->skipped.empty()) report["checks"].back()["reason"] = section->skipped;
    for (const Finding& finding : section->findings.all) {
      report["findings"].push_back({{"id", finding.id},
                                    {"severity", name_of(finding.severity)},
                                    {"check", section->name},
                                    {"where", finding.where},
                                    {"message", finding.cause},
                                    {"fix", finding.fix}});
    }
  }
  if (!checked.model) return report;
  for (const Origin& origin : checked.model->origins) {
    report["settings"].push_back(
        {{"key", origin.key},
         {"value", Json::parse(to_string(checked.model->settings, origin.field), nullptr, false)},
         {"defaulted", origin.defaulted}});
  }
  return report;
}

void print_report(const Checked& checked, bool list_settings) {
  print_heading(checked.checkpoint.where);
  std::vector<std::vector<std::string>> rows;
  for (const Section* section : checked.sections())
    rows.push_back({section->name, status_of(*section), section->skipped});
  print_table(rows, "lll");
  if (list_settings && checked.model) {
    print_heading("Settings");
    for (const Origin& origin : checked.model->origins) print_line("  " + checked.model->explain(origin.field));
  }
  Findings findings = checked.findings();
  std::ranges::stable_sort(findings.all, std::greater(), &Finding::severity);
  for (const Finding& finding : findings.all) {
    print_line();
    print_heading(fmt::format("{} [{}] {}", name_of(finding.severity), finding.id, finding.where));
    print_line("  " + finding.cause + ".");
    print_line("  " + finding.fix + ".");
  }
  print_line();
  print_heading(fmt::format(
      "{}. Errors: {}, warnings: {}, groups skipped: {}.", findings.first_error() ? "Failed" : "Passed",
      count_of(findings, Severity::Error), count_of(findings, Severity::Warning),
      std::ranges::count(checked.sections(), false, [](const Section* section) { return section->skipped.empty(); })));
}

class Check final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"SOURCE", &source_, "A folder, a file, a Hub name or a URL"},
            {"--values", &values_, "Also read the weights, to find NaN, infinity and all-zero tensors"},
            {"--settings", &settings_, "List each setting and the key that it came from"}};
  }

  Outcome run(const Common& common) override {
    const Location location = locate(source_);
    const Checked checked = [&] {
      CheckOptions options{
          .checksums = values_ || !location.remote, .values = values_, .portability = true, .threads = common.threads};
      if (!options.checksums) return check_model(location, options);
      ProgressBar bar(common, ProgressBar::Unit::Items);
      options.progress = bar.callback();
      return check_model(location, options);
    }();
    if (common.json) {
      print_json(to_json(checked));
    } else {
      print_report(checked, settings_);
    }
    return checked.findings().first_error() ? Outcome::Failed : Outcome::Done;
  }

 private:
  std::string source_;
  bool values_ = false, settings_ = false;
};

const Register<Check> kCheck("check", "List every problem in one model, each with its fix",
                             "lfmtool check ./checkpoint --values");

}  // namespace
}  // namespace lfm::cli
