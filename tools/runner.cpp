#include "tools/runner.h"

#include "lib/model/language_model.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

Model load_model(const Checkpoint& checkpoint, bool takes_images, const Common& common) {
  Findings findings;
  std::optional<Model> model =
      takes_images ? describe_model(checkpoint, findings) : describe_language_model(checkpoint, findings);
  findings.throw_first_error();
  print_findings(common, findings);
  return std::move(*model);
}

}  // namespace

Runner::Runner(const std::string& source, Precision precision, const Common& common, bool takes_images)
    : checkpoint(open_checkpoint(source)),
      model(load_model(checkpoint, takes_images, common)),
      program(lower(model, {}, ProgressBar(common, ProgressBar::Unit::Bytes).callback())),
      pool(common.threads),
      session(program, precision, {pool, common.device}) {}

double per_second(double count, double seconds) { return seconds > 0 ? count / seconds : 0; }

}  // namespace lfm::cli
