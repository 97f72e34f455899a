#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "formats/output_file.h"
#include "lib/plan/plan.h"
#include "tools/inspect_report.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 31;

/// The ledgers of the types that a model could be converted to.
class Planner {
 public:
  struct Planned {
    std::string name;
    Ledger ledger;
    std::vector<Tensor> tensors;
  };

  Planner(const Checkpoint& checkpoint, const Ledger& stored, const Hints& hints) : stored_(stored), hints_(hints) {
    Findings findings;
    model_ = describe_model(checkpoint, findings);
    if (model_ && model_->family->gguf_architecture.empty()) container_ = Container::Bundle;
    if (model_ && !findings.attempt("unplannable", [&] { make_plan(*model_, preset("f16"), container_); }))
      model_.reset();
    if (const Finding* error = findings.first_error()) obstacle_ = error->cause;
  }

  std::vector<std::string> types() const {
    if (!model_) return {"BF16", "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"};
    std::vector<std::string> names = preset_names();
    std::erase_if(names, [](const std::string& name) { return name.starts_with("int"); });  // Meant for bundles.
    return names;
  }

  Planned plan(const std::string& type) const {
    if (!model_) {
      const std::optional<Type> uniform = type_named(type);
      if (!uniform) {
        throw Error("--as " + type, "no mix of types can be planned for this model, because " + obstacle_,
                    "Name one type for all matrices, such as Q4_K or Q8_0");
      }
      return {fmt::format("{} throughout", name_of(*uniform)), with_uniform_type(stored_, hints_, *uniform), {}};
    }
    const Plan plan = make_plan(*model_, preset(type), container_);
    std::vector<Tensor> tensors;
    for (const PlannedTensor& tensor : plan.tensors) {
      // `convert` drops a copy of a tied head once it has seen that the two are equal.
      if (tensor.source.role == Role::Head && stored_.inventory.tied_head && !plan.recipe.own_head) continue;
      tensors.push_back(tensor.output());
    }
    return {plan.recipe.name, make_ledger(tensors, hints_), tensors};
  }

 private:
  const Ledger& stored_;
  const Hints& hints_;
  std::optional<Model> model_;
  Container container_ = Container::Gguf;
  std::string obstacle_;
};

std::vector<MemoryFit> find_fits(const Inspection& inspection, const Planner& planner) {
  std::vector<MemoryFit> fits;
  const auto add = [&](const std::string& name, const Ledger& ledger) {
    const int64_t left = *inspection.memory - ledger.tensor_bytes;
    fits.push_back({name, ledger.tensor_bytes, left >= 0, longest_context(ledger, inspection.cache_options, left)});
  };
  add("as stored", inspection.ledger);
  for (const std::string& type : planner.types()) {
    const Planner::Planned planned = planner.plan(type);
    if (planned.ledger.tensor_bytes < inspection.ledger.tensor_bytes) add(planned.name, planned.ledger);
  }
  std::ranges::stable_sort(fits, std::greater(), &MemoryFit::weight_bytes);
  return fits;
}

std::optional<SizeClaim> claim_of(const Location& location, const Hints& hints) {
  for (const std::string& name : {location.name, location.file, hints.text({"general.name"}).value_or(""),
                                  hints.text({"general.size_label"}).value_or("")}) {
    if (std::optional<SizeClaim> claim = size_claim(name)) return claim;
  }
  return std::nullopt;
}

void print_transfer(const Location& location) {
  if (!location.remote) return;
  const Transfer transfer = location.transfer();
  print_line(fmt::format("Read {} in {} request{}.", human_bytes(static_cast<double>(transfer.bytes)),
                         transfer.requests, transfer.requests == 1 ? "" : "s"));
}

void list_models(const Location& location, const std::vector<FileEntry>& models, const Common& common) {
  Json list = Json::array();
  std::vector<std::vector<std::string>> rows;
  for (const FileEntry& model : models) {
    list.push_back({{"path", model.path}, {"bytes", model.size ? Json(*model.size) : Json()}});
    rows.push_back({model.path, model.size ? human_bytes(static_cast<double>(*model.size)) : "?"});
  }
  if (common.json) return print_json({{"name", location.name}, {"models", list}});
  print_heading(fmt::format("{} holds {} GGUF models", location.name, models.size()));
  print_table(rows, "lr");
  print_line("Pick one by its path, or by adding its type to the source, as in :Q4_K_M.");
  print_transfer(location);
}

class Inspect final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"SOURCE", &source_, "A file, folder, Hub name or URL"},
            {"--layers", &sections_.layers, "List each layer with its parameters"},
            {"--tensors", &sections_.tensors, "List every tensor"},
            {"--metadata", &sections_.metadata, "List the config, or the GGUF keys"},
            {"--context", &context_, "Tokens to size the cache for (default: the model's longest)"},
            {"--batch", &batch_, "Sequences to size the cache for"},
            {"--kv-type", &kv_type_, "Type of cached keys and values, such as f16 or q8_0"},
            {"--as", &as_, "Show the model as it would be in this type, such as q4_k_m"},
            {"--memory", &memory_, "Show which types and contexts fit in this much, such as 16GiB"},
            {"--bandwidth", &bandwidth_, "Memory bandwidth in GB/s, for a ceiling in tokens per second"},
            {"--taps", &taps_, "Read the convolution taps and show how far back they look"},
            {"--html", &html_, "Also write the ledgers as one self-contained page"},
            {"--force", &force_, "Let --html replace an existing page"}};
  }

  Outcome run(const Common& common) override {
    Inspection inspection = read_options();
    const Location location = locate(source_);
    Findings findings;
    try {
      inspection.checkpoint = open_checkpoint(location, findings);
    } catch (const SeveralModels& several) {
      if (html_ || as_ || memory_ || taps_) throw;
      list_models(location, several.models, common);
      return Outcome::Done;
    }
    findings.throw_first_error();
    print_findings(common, findings);
    fill(inspection);

    if (html_) {
      OutputFile page(*html_);
      page.write(0, to_html(inspection));
      page.commit(force_);
    }
    if (common.json) {
      print_json(to_json(inspection, sections_));
    } else {
      print(inspection, sections_);
      print_transfer(location);
    }
    return Outcome::Done;
  }

 private:
  Inspection read_options() const {
    for (const auto& [name, value] : {std::pair("--context", context_.value_or(1)), std::pair("--batch", batch_)}) {
      if (value < 1 || value > kMostTokens)
        throw Error(name, "the value is out of range", "Give 1 to " + grouped(kMostTokens));
    }
    if (bandwidth_ && !(*bandwidth_ > 0 && *bandwidth_ < 1e9)) {
      throw Error("--bandwidth", "the value is out of range", "Give gigabytes per second, such as 100");
    }
    const std::optional<Type> kv_type = type_named(kv_type_);
    if (!kv_type) throw Error("--kv-type", "there is no type " + kv_type_, "Use f32, f16, bf16, f8_e4m3, q8_0 or q4_0");
    // Only a page may be replaced, so that no slip of the hand can cost a model's file.
    if (html_ && std::filesystem::exists(*html_) &&
        !(force_ && (html_->ends_with(".html") || html_->ends_with(".htm")))) {
      throw Error(*html_, "the file exists", "Choose another name, or replace an .html file with --force");
    }
    Inspection inspection{.cache_options = {.batch = batch_, .kv_type = *kv_type}, .bandwidth = bandwidth_};
    if (memory_) inspection.memory = static_cast<int64_t>(parse_size(*memory_, "--memory"));
    return inspection;
  }

  void fill(Inspection& inspection) const {
    const Checkpoint& checkpoint = inspection.checkpoint;
    const Hints hints = Hints::of(checkpoint);
    inspection.name = checkpoint.location.name;
    if (checkpoint.container == Container::Gguf && inspection.name != checkpoint.location.file) {
      inspection.name += checkpoint.where.substr(std::min(checkpoint.where.rfind('/'), checkpoint.where.size()));
    }
    inspection.ledger = make_ledger(checkpoint.tensors, hints);
    inspection.claim = claim_of(checkpoint.location, hints);
    inspection.cache_options.context = context_.value_or(inspection.ledger.usual_context());
    if (taps_) inspection.taps = measure_taps(inspection.ledger.inventory);
    if (as_ || memory_) {
      const Planner planner(checkpoint, inspection.ledger, hints);
      if (memory_) inspection.fits = find_fits(inspection, planner);
      if (as_) {
        Planner::Planned planned = planner.plan(*as_);
        inspection.planned_type = std::move(planned.name);
        inspection.planned_tensors = std::move(planned.tensors);
        inspection.ledger = std::move(planned.ledger);
      }
    }
    inspection.cache = cache_ledger(inspection.ledger, inspection.cache_options);
  }

  std::string source_, kv_type_ = "f16";
  std::optional<std::string> as_, memory_, html_;
  std::optional<int64_t> context_;
  int64_t batch_ = 1;
  std::optional<double> bandwidth_;
  InspectSections sections_;
  bool taps_ = false, force_ = false;
};

const Register<Inspect> kInspect("inspect",
                                 "Show a model's parameters, layers, cache and bytes per token from its headers",
                                 "lfmtool inspect HuggingFaceTB/SmolLM2-1.7B-Instruct --as q4_k_m");

}  // namespace
}  // namespace lfm::cli
