#include "lib/verify/verify.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/output_file.h"
#include "lib/model/projector.h"
#include "lib/model/vision_settings.h"
#include "lib/text/unicode.h"
#include "tools/command.h"
#include "tools/paths.h"
#include "tools/terminal.h"
#include "tools/verify_report.h"

namespace lfm::cli {
namespace {

namespace fs = std::filesystem;

void replace_with(OutputFile& file, std::string_view content) {
  file.write(0, content);
  file.commit(true);
}

bool is_projector(const Location& location) {
  if (!location.file.contains("mmproj")) return false;
  Findings found_again;
  return !projector_type(open_checkpoint(location, found_again).metadata).empty();
}

class Verify final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"FILE", &files_, "One or more GGUF files, bundles or folders, local or remote"},
            {"--against", &against_, "The model that they were made from, or a saved reference"},
            {"--mmproj", &projector_, "A GGUF's vision file (default: the one beside it)"},
            {"--text", &text_, "A UTF-8 file to measure on, in place of the built-in text"},
            {"--tokens", &tokens_, "Run at most this many tokens (default: 8192)"},
            {"--context", &context_, "Cut the text into windows of this many tokens (default: 2048)"},
            {"--skip", &skip_, "Leave the first N positions of each window unscored"},
            {"--save-reference", &save_, "Save what later runs need of the source, for use with --against"},
            {"--html", &html_, "Also write a page, with a plot of size against KL"}};
  }

  Outcome run(const Common& common) override {
    require_harmless_outputs();
    // Opened before the long work, so that a name that cannot be written costs nothing.
    std::optional<OutputFile> reference, page;
    if (save_) reference.emplace(*save_);
    if (html_) page.emplace(*html_);
    options_.tokens = tokens_.value_or(options_.tokens);
    options_.context = context_.value_or(options_.context);
    options_.skip = skip_.value_or(options_.skip);
    options_.threads = common.threads;
    options_.device = common.device;
    if (projector_) options_.projector = locate(*projector_);
    if (text_) options_.text = read_all(*open_local_file(*text_));
    if (text_ && unicode::find_invalid(*options_.text) != std::string::npos)
      throw Error(*text_, "the text is not UTF-8", "Save it as UTF-8");
    if (text_ && options_.text->empty())
      throw Error(*text_, "the file is empty", "Give some text, or leave out --text");
    std::vector<Location> locations = locate_models();

    std::vector<Verification> results;
    {
      ProgressBar bar(common, ProgressBar::Unit::Items);
      options_.progress = bar.callback();
      Verifier verifier = make_verifier();
      // Each location is let go in turn, and with it the memory that holds a remote file.
      for (Location& location : locations) results.push_back(verifier.verify(std::exchange(location, {})));
      if (reference) replace_with(*reference, verifier.save_reference());
    }
    warn_of_unused_windows(results);
    const bool passed = std::ranges::all_of(results, &Verification::passed);
    if (!common.json) {
      print_verifications(results);
    } else if (files_.size() == 1) {
      print_json(verification_json(results.front()));
    } else {
      Json files = Json::array();
      for (const Verification& result : results) files.push_back(verification_json(result));
      print_json({{"passed", passed}, {"files", files}});
    }
    if (page) replace_with(*page, verification_html(results));
    if (passed) return Outcome::Done;
    if (std::ranges::contains(results, Verdict::Broken, &Verification::verdict)) return Outcome::Failed;
    const Verification& unproven = *std::ranges::find(results, false, &Verification::passed);
    if (!unproven.writes_text) {
      throw Error(unproven.where, "the model does not write text, so only its source's tensors can vouch for it",
                  "Add --against SOURCE");
    }
    throw Error(unproven.where, "the file's tensor types or tokenizer are not implemented, so it was not run",
                "Verify another type");
  }

 private:
  /// A pattern such as *.gguf also names the later parts and the vision file, which a model takes along.
  std::vector<Location> locate_models() const {
    std::vector<Location> models, projectors;
    for (const std::string& file : files_) {
      if (is_later_part_among(file, files_)) continue;
      Location location = locate(file);
      (is_projector(location) ? projectors : models).push_back(std::move(location));
    }
    if (models.empty()) return projectors;
    for (const Location& projector : projectors)
      print_warning(projector.file + " is a vision file, so it is tested only as part of a model that takes it.");
    return models;
  }

  /// A slip of the hand must not put a report in the place of a model.
  void require_harmless_outputs() const {
    for (const std::optional<std::string>& path : {save_, html_}) {
      if (path) require_file_or_nothing(*path);
    }
    const auto holds_data = [](const std::optional<std::string>& path) {
      return path && fs::exists(*path) && !fs::is_empty(*path);
    };
    if (holds_data(save_) && !is_reference(*open_local_file(*save_)))
      throw Error(*save_, "this exists and is not a reference", "Choose another name");
    if (holds_data(html_) && !html_->ends_with(".html") && !html_->ends_with(".htm"))
      throw Error(*html_, "this exists and is not named as a page", "Choose a name that ends in .html");
    if (save_ && html_ && fs::weakly_canonical(fs::absolute(*save_)) == fs::weakly_canonical(fs::absolute(*html_)))
      throw Error(*html_, "two options name this file", "Choose another name");
  }

  void warn_of_unused_windows(std::span<const Verification> results) const {
    const auto is_compared = [](const Verification& result) { return !result.against.empty(); };
    const bool used_saved_text = against_ ? against_reference_ : std::ranges::any_of(results, is_compared);
    if (!used_saved_text || !(tokens_ || context_ || skip_)) return;
    print_warning(
        "a saved reference or a bundle's record brings its own windows, so --tokens, --context and --skip did not "
        "apply. Use --against with the source itself.");
  }

  Verifier make_verifier() {
    const std::optional<Location> source = against_ ? std::optional(locate(*against_)) : std::nullopt;
    const SourcePtr file = source && !source->file.empty() ? source->files->open(source->file) : nullptr;
    against_reference_ = file && is_reference(*file);
    if (save_ && (!source || against_reference_))
      throw Error("--save-reference", "it needs the source itself", "Add --against SOURCE");
    if (!source) return Verifier(options_);
    if (against_reference_ && text_)
      throw Error("--text", "a saved reference brings its own text", "Give the source itself");
    if (against_reference_) return {read_reference(*file), options_};
    Findings findings;
    Checkpoint checkpoint = open_checkpoint(*source, findings);
    findings.throw_first_error();
    Model model = describe_model(checkpoint);
    attach_projector(checkpoint, model, std::nullopt, findings);
    findings.throw_first_error();
    return {checkpoint, std::move(model), options_};
  }

  std::vector<std::string> files_;
  std::optional<std::string> against_, projector_, text_, save_, html_;
  std::optional<int64_t> tokens_, context_, skip_;
  VerifyOptions options_;
  bool against_reference_ = false;
};

const Register<Verify> kVerify("verify", "Test that a file works, and that it is its source's model",
                               "lfmtool verify model.gguf --against ./checkpoint");

}  // namespace
}  // namespace lfm::cli
