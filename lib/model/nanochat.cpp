#include "lib/model/nanochat.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lfm {
namespace {

/// One published model has folders under the names of transformers' files.
constexpr std::string_view kWeightsFolder = "pytorch_model.bin/";

/// The digits of "model_000650.pt", or nothing.
std::string_view step_of(std::string_view path) {
  constexpr std::string_view kStart = "model_", kEnd = ".pt";
  if (path.starts_with(kWeightsFolder)) path.remove_prefix(kWeightsFolder.size());
  if (!path.starts_with(kStart) || !path.ends_with(kEnd)) return {};
  const std::string_view step = path.substr(kStart.size(), path.size() - kStart.size() - kEnd.size());
  return step.find_first_not_of("0123456789") == std::string_view::npos ? step : std::string_view();
}

}  // namespace

std::optional<std::string> pick_nanochat_step(const FileSet& files, Findings& findings) {
  std::vector<std::string> paths;
  for (const FileEntry& file : files.list()) {
    if (!step_of(file.path).empty()) paths.push_back(file.path);
  }
  if (paths.empty()) return std::nullopt;
  std::string last = std::ranges::max(
      paths, {}, [](const std::string& path) { return std::pair(step_of(path).size(), step_of(path)); });
  if (paths.size() > 1) {
    findings.add("stray-weights", Severity::Note, files.name(),
                 fmt::format("{} is the last of {} saved steps, and the one that is read", last, paths.size()),
                 "Name a file to read another");
  }
  return last;
}

void add_nanochat_config(Checkpoint& checkpoint, const std::string& weights) {
  const std::string_view step = step_of(weights);
  if (step.empty()) return;
  const std::string name = fmt::format("{}meta_{}.json", weights.substr(0, weights.rfind('/') + 1), step);
  Json config = json_asset(checkpoint, name).value("model_config", Json());
  if (!config.is_object()) return;
  // What the config leaves to the code is read from the tensors.
  bool convolves = false;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.name.ends_with(".mlp.c_fc.weight")) config.emplace("intermediate_size", tensor.rows());
    if (!tensor.name.ends_with(".attn.conv1d.weight")) continue;
    config.emplace("n_kernel", tensor.row_length());
    convolves = true;
  }
  config.update({{"model_type", convolves ? "slc2" : "nanochat_run"},
                 {"max_position_embeddings", config.value("sequence_len", Json())},
                 {"tie_word_embeddings", false}});
  checkpoint.asset = [files = std::move(checkpoint.asset), text = dump_json(config, 2)](const std::string& asset) {
    return asset == "config.json" ? std::optional(text) : files(asset);
  };
}

std::vector<std::string> nanochat_places(const std::string& asset) {
  if (asset != "tokenizer.pkl") return {asset};
  return {asset, "tokenizer/" + asset, "tokenizer.json/" + asset};
}

}  // namespace lfm
