#include "lib/calibrate/activity.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "formats/gguf.h"
#include "lib/calibrate/kernels.h"
#include "lib/model/forms.h"
#include "lib/model/views.h"

namespace lfm {
namespace {

constexpr std::string_view kSums = ".in_sum2", kCounts = ".counts";
constexpr const char* kFix = "Use an imatrix that llama-imatrix or --save-imatrix made for this model";

using Entries = std::map<std::string, Activity>;

Entries read_gguf_entries(const SourcePtr& file) {
  const GgufFile gguf = read_gguf(file);
  if (gguf.metadata.string("general.type") != "imatrix") throw Error(file->name(), "this GGUF is no imatrix", kFix);
  Entries entries;
  for (const Tensor& tensor : gguf.tensors) {
    const std::string& name = tensor.name;
    if (name.ends_with(kSums)) entries[name.substr(0, name.size() - kSums.size())].sums = tensor.read_floats();
    if (name.ends_with(kCounts)) entries[name.substr(0, name.size() - kCounts.size())].counts = tensor.read_floats();
  }
  return entries;
}

/// The format from before GGUF: a count of entries, each a name, a count of calls and that many times its means.
Entries read_older_entries(const ByteSource& file) {
  uint64_t offset = 0;
  const auto take = [&](uint64_t count, uint64_t size) {
    if (count > (file.size() - offset) / size) throw Error(file.name(), "this is no imatrix, or it is cut short", kFix);
    return std::exchange(offset, offset + count * size);
  };
  const auto number = [&] {
    uint32_t value = 0;
    file.read(take(1, sizeof value), std::as_writable_bytes(std::span(&value, 1)));
    return value;
  };
  const auto list = [&](auto& values) {
    const uint32_t count = number();
    const uint64_t start = take(count, sizeof values[0]);
    values.resize(count);
    file.read(start, std::as_writable_bytes(std::span(values)));
  };
  Entries entries;
  for (uint32_t left = number(); left > 0; --left) {
    std::string name;
    list(name);
    entries[name].counts = {static_cast<float>(number())};
    list(entries[name].sums);
  }
  return entries;
}

bool is_head(const Weight& weight, const Model& model) { return &weight.tensor == &model.head(); }

/// A file has the columns of a delta rule's last matrix in a GGUF's order, which the model may lack.
std::vector<float> reordered(const std::vector<float>& sums, const Model& model, bool tiled) {
  if (model.heads_tiled || !model.settings.has(Mixer::DeltaNet)) return sums;
  return with_tiled_columns(constant("sums", sums), model.settings, tiled).read_floats();
}

}  // namespace

Activity::Activity(const Weight& weight)
    : columns(weight.tensor.row_length()), counts(is_expert(weight.role) ? weight.tensor.shape.front() : 1) {
  sums.resize(columns * counts.size());
}

std::vector<float> Activity::mean(int64_t expert) const {
  std::vector<float> means(columns, 1);
  for (int64_t i = 0; i < columns && counts[expert] > 0; ++i) means[i] = sums[expert * columns + i] / counts[expert];
  return means;
}

void Activity::add(int64_t expert, std::span<const float> rows, std::span<const float> weights) {
  for (int64_t row = 0; row < std::ssize(rows) / columns; ++row) {
    add_squares(rows.subspan(row * columns, columns), weights.empty() ? 1 : weights[row], &sums[expert * columns]);
    ++counts[expert];
  }
}

Activities read_imatrix(const SourcePtr& file, const Model& model) {
  Entries entries = is_gguf(*file) ? read_gguf_entries(file) : read_older_entries(*file);
  Activities activities;
  for (const Weight& weight : model.weights) {
    const std::string name = model.family->gguf_name(weight.role, weight.layer);
    auto node = entries.extract(name);
    if (!node && is_head(weight, model)) node = entries.extract("output.weight");
    if (!node || (input_of(weight.role) == Input::None && !is_head(weight, model))) continue;
    Activity& found = node.mapped();
    const Activity wanted(weight);
    if (found.counts.size() == 1) found.counts.resize(wanted.counts.size(), found.counts[0]);
    if (found.sums.size() != wanted.sums.size() || found.counts.size() != wanted.counts.size()) {
      throw Error(file->name(),
                  fmt::format("it has {} values for {}, which needs {}", found.sums.size(), name, wanted.sums.size()),
                  kFix);
    }
    const auto is_sound = [](float value) { return value >= 0 && std::isfinite(value); };
    if (!std::ranges::all_of(found.sums, is_sound) || !std::ranges::all_of(found.counts, is_sound))
      throw Error(file->name(), "it has a negative or non-finite value for " + name, kFix);
    found.columns = wanted.columns;
    if (weight.role == Role::RecurrentOut) found.sums = reordered(found.sums, model, false);
    activities[{weight.layer, weight.role}] = std::move(found);
  }
  if (!entries.empty()) throw Error(file->name(), "the model has no tensor " + entries.begin()->first, kFix);
  if (activities.empty()) throw Error(file->name(), "it holds no entry", kFix);
  return activities;
}

std::string write_imatrix(const Activities& activities, const Model& model, const std::string& dataset, int64_t windows,
                          int64_t window_tokens) {
  GgufMetadata metadata;
  metadata.set("general.type", std::string("imatrix"));
  metadata.set("imatrix.datasets", GgufArray(std::vector{dataset}));
  metadata.set("imatrix.chunk_count", static_cast<uint32_t>(windows));
  metadata.set("imatrix.chunk_size", static_cast<uint32_t>(window_tokens));
  std::vector<Tensor> tensors;
  for (const auto& [key, activity] : activities) {
    const std::string name = model.family->gguf_name(key.second, key.first);
    const int64_t experts = std::ssize(activity.counts);
    tensors
        .emplace_back(constant(name + std::string(kSums), key.second == Role::RecurrentOut
                                                              ? reordered(activity.sums, model, true)
                                                              : activity.sums))
        .shape = {experts, activity.columns};
    tensors.emplace_back(constant(name + std::string(kCounts), activity.counts)).shape = {experts, 1};
  }
  GgufLayout layout = lay_out_gguf(metadata, tensors);
  std::string content = std::move(layout.header);
  content.resize(layout.file_bytes);
  for (size_t i = 0; i < tensors.size(); ++i)
    tensors[i].read_rows(0, std::as_writable_bytes(std::span(content).subspan(layout.offsets[i], tensors[i].bytes)));
  return content;
}

}  // namespace lfm
