#include "lib/convert/calibration.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "formats/ascii.h"
#include "lib/calibrate/refit.h"
#include "lib/calibrate/survey.h"
#include "lib/model/forms.h"
#include "lib/model/rescale.h"

namespace lfm {
namespace {

/// Kept free in a budget, for each tensor: its padding, and its line in the recipe that a bundle holds.
constexpr uint64_t kSlackBytes = 96;
/// An expert with fewer tokens than this is rounded with little or no feedback.
constexpr float kThinTokens = 128;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The matrices that the recipe gives a block type, unless it also dictates how to round.
Types block_types(const Model& model, const Recipe& recipe, Container container) {
  Types types;
  for (const PlannedTensor& planned : make_plan(model, recipe, container).tensors) {
    if (is_quantized(planned.encoding.type) && planned.encoding.reach == 0)
      types[{planned.source.layer, planned.source.role}] = planned.encoding.type;
  }
  return types;
}

bool chooses_types(const Recipe& recipe, const CalibrationOptions& options) {
  // The on-device presets are layouts rather than sizes.
  return recipe.is_preset && !options.keep_types && !recipe.name.starts_with("int");
}

Recipe recipe_with(const Recipe& base, const Types& types, const Model& model) {
  // The default is for rows that no block fits.
  std::string text =
      fmt::format("[recipe]\nname = {}\nfile_type = {}\ndefault = f16\n\n[types]\n", base.name, base.file_type.value());
  for (const auto& [key, type] : types)
    text += fmt::format("{} = {}\n", model.family->gguf_name(key.second, key.first), lowercase(name_of(type)));
  if (model.vision) {
    const Rule rule = vision_rule(base);
    const std::string type = rule.choice == Rule::Choice::Fixed    ? lowercase(name_of(rule.encoding.type))
                             : rule.choice == Rule::Choice::Source ? "source"
                                                                   : "16bit";
    text += "vision = " + type + "\n";
  }
  return parse_recipe(text, base.where);
}

/// The bytes that the target leaves to the matrices. `rescaled` has the record that the file will hold.
uint64_t budget_of(const Model& plain, const Model& rescaled, const CalibrationTarget& target,
                   const CalibrationOptions& options) {
  Types smallest;
  uint64_t matrices = 0;
  for (const Weight& weight : rescaled.weights) {
    const std::vector<Type> candidates = candidate_types(weight.tensor.row_length());
    if (!is_quantizable(weight.role) || candidates.empty()) continue;
    smallest[{weight.layer, weight.role}] = candidates.front();
    matrices += bytes_for(candidates.front(), weight.tensor.elements());
  }
  const uint64_t least =
      target.bytes_of(rescaled, recipe_with(target.recipe, smallest, rescaled)) + kSlackBytes * smallest.size();
  const uint64_t size = options.size.value_or(target.bytes_of(plain, target.recipe));
  if (options.size && size < least) {
    throw Error("--size", fmt::format("the smallest types take {} bytes", least), "Give at least that");
  }
  return matrices + std::max(size, least) - least;
}

Coverage coverage_of(const Activities& activities) {
  Coverage coverage;
  for (const auto& [key, activity] : activities) {
    if (key.second != Role::ExpertDown) continue;
    for (const float tokens : activity.counts) {
      const auto count = static_cast<int64_t>(tokens);
      coverage.fewest_tokens = coverage.experts++ == 0 ? count : std::min(coverage.fewest_tokens, count);
      coverage.unseen += tokens == 0 ? 1 : 0;
      coverage.thin += tokens < kThinTokens ? 1 : 0;
    }
  }
  return coverage;
}

/// A record as long as the real one will be.
std::string blank_record(const Model& model) {
  std::vector<Rescaling> rescalings;
  for (const Junction& junction : junctions_of(model))
    rescalings.push_back({junction, std::vector<float>(junction.channels, 1)});
  return write_calibration(model, rescalings);
}

}  // namespace

void require_calibratable(const Model& model, const CalibrationTarget& target, const CalibrationOptions& options) {
  if (block_types(model, target.recipe, target.container).empty() || target.recipe.name == "source")
    throw Error("--calibrate", "the type " + target.recipe.name + " leaves nothing to calibrate",
                "Add --type q4_k_m or --size");
  if (options.size && !chooses_types(target.recipe, options))
    throw Error("--size", "the types are fixed, and so is the size", "Leave out --keep-types");
  if (options.size) budget_of(model, with_calibration(model, blank_record(model)), target, options);
}

std::vector<CalibratedOutput> calibrate(const Checkpoint& source, Model model,
                                        std::span<const CalibrationTarget> targets, const CalibrationOptions& options,
                                        const Activities* imatrix, const OutputFile& spill, Compute compute,
                                        const Progress& progress, CalibrationReport& report) {
  auto started = std::chrono::steady_clock::now();
  model = with_calibration(std::move(model), "");
  const Tokenizer tokenizer(load_vocabulary(source));
  const std::string text_name = options.text ? options.text->name() : "the built-in text";
  const Windows windows = calibration_windows(
      model, tokenizer, options.text ? read_all(*options.text) : built_in_calibration_text(tokenizer.vocabulary()),
      text_name, options.most_tokens);
  report = {.tokens = token_count(windows), .windows = std::ssize(windows)};

  const bool measures = std::ranges::any_of(
      targets, [&](const CalibrationTarget& target) { return chooses_types(target.recipe, options); });
  const Survey found = survey(model, windows, {measures, imatrix}, compute, progress);
  report.survey_seconds = seconds_since(std::exchange(started, std::chrono::steady_clock::now()));
  // A GGUF cannot state the experts' scale, and folding it in afterwards would round them twice.
  const bool has_gguf = std::ranges::contains(targets, Container::Gguf, &CalibrationTarget::container);
  const Model rescaled = with_calibration(has_gguf ? with_routed_scale_folded(model) : model, found.calibration);

  std::vector<CalibratedOutput> outputs;
  std::vector<Types> types;
  for (const CalibrationTarget& target : targets) {
    Recipe recipe = target.recipe;
    if (chooses_types(recipe, options))
      recipe = recipe_with(recipe, allocate(found.options, budget_of(model, rescaled, target, options)), model);
    types.push_back(block_types(rescaled, recipe, target.container));
    report.recipes.push_back(recipe);
    outputs.push_back({recipe.own_head ? with_own_head(rescaled) : rescaled, recipe});
  }

  uint64_t end = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (Weight& weight : outputs[i].model.weights) {
      const auto type = types[i].find({weight.layer, weight.role});
      if (type == types[i].end()) continue;
      const uint64_t bytes = bytes_for(type->second, weight.tensor.elements());
      weight.tensor = {
          weight.tensor.name, type->second, weight.tensor.shape, nullptr, std::exchange(end, end + bytes), bytes};
    }
  }
  spill.resize(end);
  const SourcePtr spilled = spill.contents();
  for (CalibratedOutput& output : outputs) {
    for (Weight& weight : output.model.weights) {
      if (!weight.tensor.source) weight.tensor.source = spilled;
    }
  }
  const Deliver deliver = [&](size_t output, const Weight& weight) {
    spill.write(outputs[output].model.find(weight.role, weight.layer)->offset, weight.tensor.mapped());
  };
  const Activities activities = refit(model, rescaled, windows, types, deliver,
                                      options.makes_imatrix ? Watch::All : Watch::ExpertDown, compute, progress);
  report.coverage = coverage_of(activities);
  if (options.makes_imatrix) {
    report.imatrix = write_imatrix(activities, model, std::filesystem::path(text_name).filename(), report.windows,
                                   std::ssize(windows.front()));
  }
  report.fit_seconds = seconds_since(started);
  return outputs;
}

}  // namespace lfm
