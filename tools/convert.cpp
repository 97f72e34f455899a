#include "lib/convert/convert.h"

#include <fmt/format.h>

#include <chrono>
#include <map>
#include <nlohmann/json.hpp>

#include "formats/local_file.h"
#include "lib/check/check.h"
#include "lib/model/lora.h"
#include "tools/command.h"
#include "tools/terminal.h"
#include "tools/verify_report.h"

namespace lfm::cli {
namespace {

Part parse_part(const std::string& text) {
  Part part{};
  char slash = 0;
  std::istringstream stream(text);
  if (!(stream >> part.index >> slash >> part.count) || !stream.eof() || slash != '/' || part.index < 1 ||
      part.index > part.count) {
    throw Error("--part", "'" + text + "' is not K/N with K from 1 to N", "Write it as in 2/8");
  }
  return part;
}

double bits_per_weight(uint64_t bytes, int64_t weights) {
  return 8.0 * static_cast<double>(bytes) / static_cast<double>(weights);
}

int64_t weights_in(const Artifact& artifact) {
  int64_t count = 0;
  for (const PlannedTensor& tensor : artifact.tensors) count += tensor.source.tensor.elements();
  return count;
}

Json describe(const Artifact& artifact, uint64_t bytes, bool list_tensors) {
  Json output = {{"path", artifact.path.string()},
                 {"type", artifact.type},
                 {"bytes", bytes},
                 {"tensor_count", artifact.tensors.size()},
                 {"tensor_bytes", artifact.tensor_bytes()},
                 {"bits_per_weight", bits_per_weight(std::min(bytes, artifact.tensor_bytes()), weights_in(artifact))}};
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

void warn_of_requantizing(const std::vector<Artifact>& artifacts) {
  for (const Artifact& artifact : artifacts) {
    if (std::ranges::none_of(artifact.tensors, &PlannedTensor::is_requantized)) continue;
    return print_warning(
        "the source is already quantized, so quality is lost twice. Convert from the original weights if you have "
        "them.");
  }
}

class Convert final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"SOURCE", &source_, "A folder, a file, a Hub name or a URL"},
            {"-o,--output", &output_, "A name ending in .gguf or .lfm, or a folder for safetensors"},
            {"--type", &types_,
             fmt::format("One or more, with commas, of: {} (default: source)", fmt::join(preset_names(), " "))},
            {"--recipe", &recipes_, "An INI file that gives tensors their types"},
            {"--lora", &lora_, "A PEFT adapter to merge: its folder or Hub name"},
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
    const ConvertOptions options = read_options(common);
    Checked checked = check_model(locate(source_));
    print_findings(common, require_convertible(checked));
    Checkpoint& source = checked.checkpoint;
    std::optional<Model>& model = checked.model;
    if (lora_) merge_lora(locate(*lora_), source, *model);

    Converted result;
    bool estimated = false;
    if (dry_run_) {
      Conversion conversion = plan_conversion(source, *model, options);
      result.artifacts = std::move(conversion.artifacts);
      estimated = conversion.estimated;
      for (const Artifact& artifact : result.artifacts) result.bytes.push_back(artifact.bytes());
    } else {
      ProgressBar bar(common, verify_ ? ProgressBar::Unit::Items : ProgressBar::Unit::Bytes);
      result = convert(source, *model, options, bar.callback());
    }
    warn_of_requantizing(result.artifacts);
    if (result.resumed) print_note(common, "carried on from an interrupted run");
    report(common, result, estimated,
           std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
    if (result.rejected) print_error("an output failed verification, so nothing was written");
    return result.rejected ? Outcome::Failed : Outcome::Done;
  }

 private:
  ConvertOptions read_options(const Common& common) const {
    if (!output_ && !dry_run_) throw Error("command line", "there is no output", "Add -o model.gguf");
    ConvertOptions options{
        .output = output_.value_or("model.gguf"), .replace = force_, .verify = verify_, .threads = common.threads};
    for (const std::string& list : types_) {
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
    if (options.recipes.empty()) options.recipes.push_back(preset("source"));
    options.packaging.compress = compress_;
    if (split_size_) options.packaging.split_size = parse_size(*split_size_, "--split-size");
    if (part_) options.packaging.part = parse_part(*part_);
    return options;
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
    }
    Json report = {{"outputs", outputs}, {"dry_run", dry_run_}, {"estimated", estimated}, {"seconds", seconds}};
    for (const Verification& verification : result.verifications)
      report["verifications"].push_back(verification_json(verification));
    if (common.json) return print_json(report);
    print_verifications(result.verifications);
    if (!dry_run_) print_line(fmt::format("Done in {:.1f} s.", seconds));
  }

  std::string source_;
  std::optional<std::string> output_, lora_, split_size_, part_;
  std::vector<std::string> types_, recipes_;
  bool head_sym_ = false, compress_ = false, dry_run_ = false, list_tensors_ = false, force_ = false, verify_ = false;
};

const Register<Convert> kConvert("convert", "Convert a model to GGUF, a bundle or safetensors");

}  // namespace
}  // namespace lfm::cli
