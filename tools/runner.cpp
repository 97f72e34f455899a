#include "tools/runner.h"

#include "tools/terminal.h"

namespace lfm::cli {
namespace {

Program load_program(const Checkpoint& checkpoint, const Common& common) {
  Findings findings;
  const std::optional<Model> model = describe_model(checkpoint, findings);
  findings.throw_first_error();
  print_findings(common, findings);
  ProgressBar bar(common, ProgressBar::Unit::Bytes);
  return lower(*model, {}, bar.callback());
}

}  // namespace

Runner::Runner(const std::string& source, Precision precision, const Common& common)
    : checkpoint(open_checkpoint(source)),
      program(load_program(checkpoint, common)),
      pool(common.threads),
      session(program, precision, {pool, common.device}) {}

double per_second(double count, double seconds) { return seconds > 0 ? count / seconds : 0; }

}  // namespace lfm::cli
