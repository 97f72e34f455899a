#include "lib/verify/verify.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/output_file.h"
#include "lib/model/projector.h"
#include "lib/text/unicode.h"
#include "tools/command.h"
#include "tools/terminal.h"
#include "tools/verify_report.h"

namespace lfm::cli {
namespace {

namespace fs = std::filesystem;

class Verify final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"FILE", &files_, "One or more GGUF files, bundles or folders, local or remote"},
            {"--against", &against_, "The model that they were made from, or a saved reference"},
            {"--mmproj", &projector_, "A GGUF's vision file (default: the one beside it)"},
            {"--text", &text_, "A UTF-8 file to measure on, in place of the built-in text"},
            {"--tokens", &options_.tokens, "Run at most this many tokens (default: 8192)"},
            {"--context", &options_.context, "Cut the text into windows of this many tokens (default: 2048)"},
            {"--skip", &options_.skip, "Leave the first N positions of each window unscored"},
            {"--save-reference", &save_, "Save what later runs need of the source, for use with --against"},
            {"--html", &html_, "Also write a page, with a plot of size against KL"}};
  }

  Outcome run(const Common& common) override {
    require_harmless_outputs();
    options_.threads = common.threads;
    options_.device = common.device;
    if (projector_) options_.projector = locate(*projector_);
    if (text_) options_.text = read_all(*open_local_file(*text_));
    if (text_ && unicode::find_invalid(*options_.text) != std::string::npos)
      throw Error(*text_, "the text is not UTF-8", "Save it as UTF-8");
    std::vector<Location> locations(files_.size());
    std::ranges::transform(files_, locations.begin(), [](const std::string& file) { return locate(file); });

    std::vector<Verification> results;
    {
      ProgressBar bar(common, ProgressBar::Unit::Items);
      options_.progress = bar.callback();
      Verifier verifier = make_verifier();
      for (const Location& location : locations) results.push_back(verifier.verify(location));
      if (save_) write_whole_file(*save_, verifier.save_reference());
    }
    const bool passed = std::ranges::all_of(results, &Verification::passed);
    if (!common.json) {
      print_verifications(results);
    } else if (results.size() == 1) {
      print_json(verification_json(results.front()));
    } else {
      Json files = Json::array();
      for (const Verification& result : results) files.push_back(verification_json(result));
      print_json({{"passed", passed}, {"files", files}});
    }
    if (html_) write_whole_file(*html_, verification_html(results));
    if (passed) return Outcome::Done;
    if (std::ranges::count(results, Verdict::Broken, &Verification::verdict) > 0) return Outcome::Failed;
    const Verification& unproven = *std::ranges::find(results, false, &Verification::passed);
    if (!unproven.writes_text) {
      throw Error(unproven.where, "the model does not write text, so only its source's tensors can vouch for it",
                  "Add --against SOURCE");
    }
    throw Error(unproven.where, "the file's tensor types or tokenizer are not implemented, so it was not run",
                "Verify another type");
  }

 private:
  /// A slip of the hand must not put a report in the place of a model.
  void require_harmless_outputs() const {
    const auto holds_data = [](const std::optional<std::string>& path) {
      return path && fs::exists(*path) && !fs::is_empty(*path);
    };
    if (holds_data(save_) && !is_reference(*open_local_file(*save_)))
      throw Error(*save_, "this exists and is not a reference", "Choose another name");
    if (holds_data(html_) && !html_->ends_with(".html") && !html_->ends_with(".htm"))
      throw Error(*html_, "this exists and is not named as a page", "Choose a name that ends in .html");
  }

  Verifier make_verifier() const {
    const std::optional<Location> source = against_ ? std::optional(locate(*against_)) : std::nullopt;
    const SourcePtr file = source && !source->file.empty() ? source->files->open(source->file) : nullptr;
    const bool saved = file && is_reference(*file);
    if (save_ && (!source || saved))
      throw Error("--save-reference", "it needs the source itself", "Add --against SOURCE");
    if (!source) return Verifier(options_);
    if (saved && text_) throw Error("--text", "a saved reference brings its own text", "Give the source itself");
    if (saved) return {read_reference(*file), options_};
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
  VerifyOptions options_;
};

const Register<Verify> kVerify("verify", "Test that a file works, and that it is its source's model",
                               "lfmtool verify model.gguf --against ./checkpoint");

}  // namespace
}  // namespace lfm::cli
