#include "lib/verify/vision.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/model/vision_settings.h"
#include "lib/run/image_encoder.h"
#include "lib/verify/pass.h"
#include "lib/verify/tensors.h"
#include "lib/verify/thresholds.h"
#include "lib/verify/twin.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// Slopes, edges and rings that differ in each colour. It is small enough to be one crop, and no square.
Image built_in_picture(const ImageSettings& settings) {
  Image image = Image::blank("the built-in picture", {10 * settings.token_side(), 7 * settings.token_side()});
  for (int64_t y = 0; y < image.size.height; ++y) {
    for (int64_t x = 0; x < image.size.width; ++x) {
      uint8_t* pixel = image.row(y) + x * Image::kChannels;
      pixel[0] = 255 * x / image.size.width;
      pixel[1] = (x / 23 + y / 37) % 2 == 0 ? 40 : 200;
      pixel[2] = (x * x + 2 * y * y) / 64 % 256;
    }
  }
  return image;
}

std::vector<float> rows_of(const Vision& vision, ThreadPool& pool, const Progress& progress) {
  const EncodedImage image = ImageEncoder(vision, Precision::Standard, pool, progress)
                                 .encode(built_in_picture(vision.settings.image), progress);
  std::vector<float> rows;
  for (const std::vector<float>& crop : image.crops) rows.append_range(crop);
  return rows;
}

Json settings_of(const Vision& vision) {
  Json json = write_vision_config(vision);
  json.update(write_processor_config(vision));
  json["output_size"] = vision.settings.output;
  json.erase("projector_bias");  // Zeros may stand for none.
  for (const char* section : {"vision_config", "image_processor"}) {
    const Json inner = json[section];
    json.erase(section);
    json.update(inner);
  }
  return json;
}

void compare_vision_settings(const Vision& source, const Vision& file, Stage& stage) {
  const Json right = settings_of(source), found = settings_of(file);
  for (const auto& item : right.items()) {
    const std::string& key = item.key();
    if (found[key] == item.value()) continue;
    const bool is_open = std::ranges::count(file.unstated, key) + std::ranges::contains(source.unstated, key);
    (is_open ? stage.warnings : stage.failures)
        .push_back(fmt::format("{} is {}, and {} in the source{}", key, dump_json(found[key]), dump_json(item.value()),
                               is_open ? "; one of them does not state it" : ""));
  }
}

/// The tower's tensors in the form that the language model's are compared in, each numbered by its place.
Model numbered(const Vision& vision) {
  Model model{.where = vision.where};
  for (const VisionWeight& weight : vision.weights) {
    constexpr int kParts = static_cast<int>(VisionPart::Unused);
    const int place = ((weight.layer + 1) * kParts + static_cast<int>(weight.part)) * 2 + (weight.is_bias ? 1 : 0);
    if (weight.part != VisionPart::Unused) model.weights.push_back({Role::Vision, place, weight.tensor});
  }
  std::ranges::sort(model.weights, {}, &Weight::layer);
  return model;
}

/// `source` with each tensor in the type that `file` gives it.
Vision twin_of(Vision source, const Vision& file) {
  for (VisionWeight& weight : source.weights) {
    const Tensor* other = file.find(weight.part, weight.layer, weight.is_bias);
    if (other == nullptr) continue;
    const Model alone{.weights = {{Role::Vision, kNoLayer, weight.tensor}}};
    weight.tensor = rounded(alone, [&](const Weight&) { return other->type; }).weights.front().tensor;
  }
  return source;
}

void compare(const Vision& source, Vision file, ThreadPool& pool, const Progress& progress, Verification& result) {
  Stage& stage = *result.vision;
  compare_vision_settings(source, file, stage);
  if (!stage.failures.empty()) return;
  file = with_projector_biases(std::move(file));
  const Vision arranged =
      in_container_form(with_projector_biases(source), file.planar ? Container::Gguf : Container::Bundle);
  const std::vector<TensorError> errors = compare_tensors(numbered(arranged), numbered(file), pool, progress, stage);
  result.tensor_errors.append_range(errors);
  if (!stage.ran || errors.size() != numbered(arranged).weights.size()) return;

  file.settings.image = source.settings.image;  // They differ at most where one is a guess.
  const std::vector<float> right = rows_of(source, pool, progress), found = rows_of(file, pool, progress);
  if (!std::isfinite(max_magnitude(found))) return stage.failures.push_back("an image's embeddings are not finite");
  const double error = *(result.embedding_error = relative_distance(right, found));
  stage.summary += fmt::format("; an image's embeddings differ by {:.3g}%", 100 * error);
  if (error <= thresholds::kLayerNoise) return;
  const double expected = relative_distance(right, rows_of(twin_of(arranged, file), pool, progress));
  if (error <= thresholds::kLayerError * expected + thresholds::kLayerNoise) return;
  stage.failures.push_back(fmt::format(
      "an image's embeddings are off by {:.3g}%, where these types should give {:.3g}%", 100 * error, 100 * expected));
}

}  // namespace

void verify_vision(const Vision* source, const Vision* file, ThreadPool& pool, const Progress& progress,
                   Verification& result) {
  Stage& stage = result.vision.value();
  if (file == nullptr) {
    stage.summary = "the file has no vision tower";
    stage.warnings.emplace_back(
        "the source takes images, and the file does not. A GGUF needs its mmproj file beside it");
  } else if (source != nullptr) {
    compare(*source, *file, pool, progress, result);
  } else if (std::ranges::all_of(file->weights, can_decode, &VisionWeight::stored)) {
    stage.ran = true;
    stage.summary = "no tower to compare with; ran it on an image";
    if (!std::isfinite(max_magnitude(rows_of(*file, pool, progress))))
      stage.failures.emplace_back("an image's embeddings are not finite");
  } else {
    stage.summary = "the tower has types that cannot be decoded";
  }
}

}  // namespace lfm
