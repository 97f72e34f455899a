#include "lib/convert/convert.h"

#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/local_file.h"
#include "lib/check/check.h"
#include "lib/model/draft.h"
#include "lib/model/lora.h"
#include "lib/model/source_guard.h"
#include "tools/command.h"
#include "tools/convert_report.h"
#include "tools/paths.h"
#include "tools/terminal.h"
#include "tools/verify_report.h"

namespace lfm::cli {
namespace {

SplitPart parse_part(const std::string& text) {
  SplitPart part{};
  char slash = 0;
  std::istringstream stream(text);
  if (!(stream >> part.index >> slash >> part.count) || !stream.eof() || slash != '/' || part.index < 1 ||
      part.index > part.count) {
    throw Error("--part", "'" + text + "' is not K/N with K from 1 to N", "Write it as in 2/8");
  }
  return part;
}

/// The smallest common preset that is as large as --size. It gives the file its label, and a dry run its plan.
Recipe preset_for_size(const Checkpoint& source, const Model& model, ConvertOptions options, uint64_t size) {
  options.calibration.reset();
  options.packaging = {};
  for (const char* name : {"q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "q8_0"}) {
    options.recipes = {preset(name)};
    if (plan_conversion(source, model, options).artifacts.front().bytes() >= size) break;
  }
  return options.recipes.front();
}

class Convert final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"SOURCE", &source_, "A folder, a file, a Hub name or a URL"},
        {"-o,--output", &output_, "A name ending in .gguf or .lfm, or a folder for safetensors"},
        {"--type", &types_,
         fmt::format("One or more, with commas, of: {} (default: source)", fmt::join(preset_names(), " "))},
        {"--recipe", &recipes_, "An INI file that gives tensors their types"},
        {"--mmproj", &projector_, "A GGUF source's vision file (default: the one beside it)"},
        {"--lora", &lora_, "A PEFT adapter to merge: its folder or Hub name"},
        {"--target", &target_, "For a draft: the model that it drafts for, whose tokenizer it takes"},
        {"--calibrate", &calibrate_, "Run the model over text, and choose types and roundings that change it least"},
        {"--size", &size_, "With --calibrate: the file's size, such as 1.5GB, in place of a type's"},
        {"--keep-types", &keep_types_, "With --calibrate: keep the preset's own types"},
        {"--calibration-text", &calibration_text_, "Calibrate on this file, not on the built-in text"},
        {"--calibration-tokens", &calibration_tokens_, "Use at most this many tokens of it (default: 32768)"},
        {"--save-recipe", &save_recipe_, "With --calibrate: write the chosen types to this file"},
        {"--imatrix", &imatrix_, "Weigh columns by this importance matrix of llama.cpp's"},
        {"--save-imatrix", &save_imatrix_, "With --calibrate: write an importance matrix to this file"},
        {"--head-sym", &head_sym_, "With int8hu: let the head use all 256 levels"},
        {"--compress", &compress_, "Compress a bundle, without loss"},
        {"--split-size", &split_size_, "Split a GGUF into files of at most this size, such as 45GB"},
        {"--part", &part_, "K/N: write only the Kth of N split files"},
        {"--verify", &verify_, "Verify each output against the source, and keep none unless all pass"},
        {"--dry-run", &dry_run_, "Print the plan and write nothing"},
        {"--tensors", &list_tensors_, "List each tensor's type"},
        {"--force", &force_, "Replace an existing output"}};
  }

  Outcome run(const Common& common) override {
    const auto started = std::chrono::steady_clock::now();
    ConvertOptions options = read_options(common);
    Checked checked =
        check_model(locate(source_), {.projector = projector_ ? std::optional(locate(*projector_)) : std::nullopt});
    print_findings(common, require_convertible(checked));
    Checkpoint& source = checked.checkpoint;
    std::optional<Model>& model = checked.model;
    if (lora_) merge_lora(locate(*lora_), source, *model);
    if (target_) {
      borrow_tokenizer(open_checkpoint(*target_), *model, source);
    } else if (lacks_tokenizer(source, *model)) {
      throw Error(source.where, "a draft's GGUF holds its target's tokenizer, and there is none here",
                  "Add --target with the model that it drafts for");
    }
    if (size_) {
      options.recipes = {preset_for_size(source, *model, options, parse_size(*size_, "--size"))};
      options.recipes.front().name = *size_;
    }

    Converted result;
    bool estimated = false;
    if (dry_run_) {
      Conversion conversion = plan_conversion(source, *model, options);
      result.artifacts = std::move(conversion.artifacts);
      estimated = conversion.estimated;
      for (const Artifact& artifact : result.artifacts) result.bytes.push_back(artifact.bytes());
    } else {
      check_side_files(source, *model, options);
      const std::unique_ptr<OutputFile> recipe = open_side_file(save_recipe_), imatrix = open_side_file(save_imatrix_);
      ProgressBar bar(common, verify_ || options.calibration ? ProgressBar::Unit::Items : ProgressBar::Unit::Bytes);
      result = convert(source, *model, options, bar.callback());
      if (result.calibration && !result.rejected) {
        save(recipe.get(), result.calibration->recipes.front().text);
        save(imatrix.get(), result.calibration->imatrix);
      }
    }
    warn_of_requantizing(result.artifacts, options.calibration.has_value());
    if (imatrix_ && !options.calibration) warn_of_unused_imatrix(result.artifacts);
    if (result.resumed) print_note(common, "carried on from an interrupted run");
    report(common, result, estimated,
           std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
    if (result.rejected) print_error("an output failed verification, so nothing was written");
    return result.rejected ? Outcome::Failed : Outcome::Done;
  }

 private:
  ConvertOptions read_options(const Common& common) const {
    if (!output_ && !dry_run_) throw Error("command line", "there is no output", "Add -o model.gguf");
    // As after `-o $UNSET --force`.
    if (output_ && output_->starts_with('-'))
      throw Error("--output", "'" + *output_ + "' looks like an option", "Give a name, or put ./ in front of this one");
    ConvertOptions options{.output = output_.value_or("model.gguf"),
                           .replace = force_,
                           .verify = verify_,
                           .threads = common.threads,
                           .device = common.device};
    for (const std::string& list : types_) {
      if (list.empty()) throw Error("--type", "the value is empty", "Name a type, such as q4_k_m");
      std::istringstream names(list);
      for (std::string name; std::getline(names, name, ',');) options.recipes.push_back(preset(name));
    }
    if (head_sym_) {
      const auto recipe = std::ranges::find(options.recipes, "int8hu", &Recipe::name);
      if (recipe == options.recipes.end())
        throw Error("--head-sym", "it changes the int8hu type alone", "Add --type int8hu");
      *recipe = preset("int8hu_sym");
    }
    for (const std::string& path : recipes_)
      options.recipes.push_back(parse_recipe(read_all(*open_local_file(path)), path));
    read_calibration_options(options);
    if (options.recipes.empty()) options.recipes.push_back(preset("source"));
    options.packaging.compress = compress_;
    if (split_size_) options.packaging.split_size = parse_size(*split_size_, "--split-size");
    if (part_) options.packaging.part = parse_part(*part_);
    return options;
  }

  void read_calibration_options(ConvertOptions& options) const {
    if (imatrix_) options.imatrix = open_local_file(*imatrix_);
    if (!calibrate_ && !size_ && !calibration_text_) {
      if (keep_types_ || calibration_tokens_ || save_recipe_ || save_imatrix_)
        throw Error("command line", "an option of calibration is given without it", "Add --calibrate");
      return;
    }
    CalibrationOptions& calibration = options.calibration.emplace();
    calibration.keep_types = keep_types_;
    calibration.makes_imatrix = save_imatrix_.has_value();
    calibration.most_tokens = calibration_tokens_.value_or(calibration.most_tokens);
    if (calibration.most_tokens < 1)
      throw Error("--calibration-tokens", "zero tokens calibrate nothing", "Give some thousands");
    if (calibration_text_) calibration.text = open_local_file(*calibration_text_);
    if (size_) calibration.size = parse_size(*size_, "--size");
    if (size_ && !options.recipes.empty())
      throw Error("--size", "it takes the place of --type and --recipe", "Give only one of them");
    if (save_recipe_ && options.recipes.size() > 1)
      throw Error("--save-recipe", "it is for one output, and there are several", "Give one type");
  }

  /// Not even --force lets one file that the options name replace another.
  void check_side_files(const Checkpoint& source, const Model& model, const ConvertOptions& options) const {
    if (!save_recipe_ && !save_imatrix_ && !imatrix_ && !calibration_text_) return;
    const auto resolved = [](const std::filesystem::path& path) {
      return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
    };
    std::set<std::filesystem::path> taken;
    for (const auto& path : {calibration_text_, imatrix_}) {
      if (path) taken.insert(resolved(*path));
    }
    for (const std::string& path : recipes_) taken.insert(resolved(path));
    for (const Artifact& artifact : plan_conversion(source, model, options).artifacts) {
      if (!taken.insert(resolved(artifact.path)).second)
        throw Error(artifact.path, "the output would replace the input", "Choose another name");
    }
    if (output_) taken.insert(resolved(*output_));
    for (const auto& path : {save_recipe_, save_imatrix_}) {
      if (!path) continue;
      require_not_source(*path, source);
      if (!taken.insert(resolved(*path)).second)
        throw Error(*path, "two options name this file", "Choose another name");
    }
  }

  /// Opened before the long work, so that a name that cannot be written costs nothing.
  std::unique_ptr<OutputFile> open_side_file(const std::optional<std::string>& path) const {
    if (!path) return nullptr;
    require_file_or_nothing(*path);
    if (std::filesystem::exists(*path) && !force_)
      throw Error(*path, "the file already exists", "Add --force to replace it");
    return std::make_unique<OutputFile>(*path);
  }

  void save(OutputFile* file, std::string_view content) const {
    if (file == nullptr) return;
    file->write(0, content);
    file->commit(force_);
  }

  void report(const Common& common, const Converted& result, bool estimated, double seconds) const {
    Json outputs = Json::array();
    for (size_t i = 0; i < result.bytes.size(); ++i) {
      const Artifact& artifact = result.artifacts[i];
      outputs.push_back(describe(artifact, result.bytes[i], list_tensors_));
      if (common.json) continue;
      print_heading(fmt::format("{} {}: {}, {}{} bytes ({}), {:.2f} bits per weight",
                                dry_run_ ? "Would write" : "Wrote", artifact.path.string(), artifact.type,
                                estimated ? "at most " : "", grouped(static_cast<int64_t>(result.bytes[i])),
                                human_bytes(static_cast<double>(result.bytes[i])),
                                outputs.back()["bits_per_weight"].get<double>()));
      print_plan(artifact, list_tensors_);
      if (result.calibration && !list_tensors_) print_types_by_role(artifact);
    }
    Json report = {{"outputs", outputs}, {"dry_run", dry_run_}, {"estimated", estimated}, {"seconds", seconds}};
    for (const Verification& verification : result.verifications)
      report["verifications"].push_back(verification_json(verification));
    if (result.calibration) report["calibration"] = calibration_json(*result.calibration);
    if (common.json) return print_json(report);
    if (result.calibration) print_calibration(*result.calibration);
    print_verifications(result.verifications);
    if (!dry_run_) print_line(fmt::format("Done in {:.1f} s.", seconds));
  }

  std::string source_;
  std::optional<std::string> output_, projector_, lora_, target_, split_size_, part_;
  std::optional<std::string> size_, calibration_text_, save_recipe_, imatrix_, save_imatrix_;
  std::optional<int64_t> calibration_tokens_;
  bool calibrate_ = false, keep_types_ = false;
  std::vector<std::string> types_, recipes_;
  bool head_sym_ = false, compress_ = false, dry_run_ = false, list_tensors_ = false, force_ = false, verify_ = false;
};

const Register<Convert> kConvert("convert", "Convert a model to GGUF, a bundle or safetensors",
                                 "lfmtool convert ./checkpoint -o model.gguf --type q4_k_m --calibrate");

}  // namespace
}  // namespace lfm::cli
