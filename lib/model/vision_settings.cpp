#include "lib/model/vision_settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/limits.h"
#include "lib/model/config_reader.h"

namespace lfm {
namespace {

/// llama.cpp has one tiling built in, so ours travels as JSON under a key of our own.
constexpr const char* kTilingKey = "lfmtool.vision.tiling";
constexpr const char* kNestedKey = "image_processor";
constexpr const char *kTypeKey = "clip.projector_type", *kEpsilonKey = "clip.vision.attention.layer_norm_epsilon",
                     *kFilterKey = "clip.vision.image_resize_algo", *kPatchKey = "clip.vision.patch_size",
                     *kMergeKey = "clip.vision.projector.scale_factor", *kOutputKey = "clip.vision.projection_dim";
constexpr std::string_view kFilterNames[] = {"", "lanczos", "bilinear", "bicubic"};

struct TowerSize {
  int64_t VisionSettings::* field;
  const char *config, *gguf;
  int64_t most;
};
constexpr TowerSize kTowerSizes[] = {
    {&VisionSettings::layers, "num_hidden_layers", "clip.vision.block_count", limits::kLayers},
    {&VisionSettings::width, "hidden_size", "clip.vision.embedding_length", limits::kDimension},
    {&VisionSettings::inner, "intermediate_size", "clip.vision.feed_forward_length", limits::kDimension},
    {&VisionSettings::heads, "num_attention_heads", "clip.vision.attention.head_count", limits::kDimension}};

struct TilingSize {
  int64_t ImageSettings::* field;
  const char* key;
  int64_t most;
};
constexpr TilingSize kTilingSizes[] = {{&ImageSettings::tile, "tile_size", limits::kDimension},
                                       {&ImageSettings::min_tiles, "min_tiles", limits::kImageTiles},
                                       {&ImageSettings::max_tiles, "max_tiles", limits::kImageTiles},
                                       {&ImageSettings::min_tokens, "min_image_tokens", limits::kCropPatches},
                                       {&ImageSettings::max_tokens, "max_image_tokens", limits::kCropPatches}};
constexpr std::pair<bool ImageSettings::*, const char*> kTilingFlags[] = {
    {&ImageSettings::splits, "do_image_splitting"}, {&ImageSettings::thumbnail, "use_thumbnail"}};
using Colour = std::array<float, Image::kChannels>;
constexpr std::pair<Colour ImageSettings::*, const char*> kColours[] = {{&ImageSettings::mean, "image_mean"},
                                                                        {&ImageSettings::deviation, "image_std"}};

void read_size(ConfigReader& config, const std::string& key, int64_t most, int64_t& value) {
  value = config.get<int64_t>(key).value_or(value);
  if (value < 1 || value > most) config.refuse(key, fmt::format("is {}, but it must be from 1 to {}", value, most));
}

/// Reads the keys of an image processor. The patch's and the token's sizes are already the tower's.
void read_processor(ConfigReader& config, ImageSettings& image) {
  for (const auto& [key, size] : {std::pair{"encoder_patch_size", image.patch}, {"downsample_factor", image.merge}}) {
    if (const int64_t stated = config.get<int64_t>(key).value_or(size); stated != size)
      config.refuse(key, fmt::format("is {}, but the model's is {}", stated, size));
  }
  for (const TilingSize& size : kTilingSizes) read_size(config, size.key, size.most, image.*size.field);
  for (const auto& [field, key] : kTilingFlags) image.*field = config.get<bool>(key).value_or(image.*field);
  image.tolerance = config.get<double>("max_pixels_tolerance").value_or(image.tolerance);
  if (!std::isfinite(image.tolerance)) config.refuse("max_pixels_tolerance", "is not finite");
  if (image.splits && image.min_tiles > image.max_tiles) config.refuse("min_tiles", "is above max_tiles");
  const int64_t across = image.tile / image.patch;
  if (image.splits && (image.tile % image.token_side() != 0 || across * across > limits::kCropPatches)) {
    config.refuse("tile_size", fmt::format("is {}, but it must be a multiple of {} and give at most {} patches",
                                           image.tile, image.token_side(), limits::kCropPatches));
  }
  const int64_t filter = config.get<int64_t>("resample").value_or(static_cast<int>(image.filter));
  if (filter < 1 || filter >= std::ssize(kFilterNames))
    config.refuse("resample",
                  fmt::format("is {}, and only 1 (Lanczos), 2 (bilinear) and 3 (bicubic) are implemented", filter));
  image.filter = static_cast<Filter>(filter);

  for (const auto& [field, key] : kColours) {
    const Json* value = config.find(key);
    if (value == nullptr || value->is_null()) continue;
    const Json list = value->is_array() ? *value : Json::array({*value, *value, *value});
    const auto is_finite = [](const Json& one) { return one.is_number() && std::isfinite(one.get<float>()); };
    if (list.size() != Image::kChannels || !std::all_of(list.begin(), list.end(), is_finite))
      config.refuse(key, "is not three finite numbers");
    image.*field = list.get<Colour>();
  }
  if (std::ranges::min(image.deviation) <= 0) config.refuse("image_std", "is not above zero");
  for (const char* key : {"do_rescale", "do_normalize"}) config.require_value(key, true);
  if (!(std::abs(config.get<double>("rescale_factor").value_or(1.0 / 255) * 255 - 1) < 1e-5))
    config.refuse("rescale_factor", "is not 1/255, and only that is implemented");
}

Json tiling_json(const ImageSettings& image) {
  Json json = {{"max_pixels_tolerance", image.tolerance}};
  for (const TilingSize& size : kTilingSizes) json[size.key] = image.*size.field;
  for (const auto& [field, key] : kTilingFlags) json[key] = image.*field;
  return json;
}

/// The keys of `read_processor` that can take more than one value.
Json processor_json(const ImageSettings& image) {
  Json json = tiling_json(image);
  json.update({{"encoder_patch_size", image.patch},
               {"downsample_factor", image.merge},
               {"resample", static_cast<int>(image.filter)}});
  for (const auto& [field, key] : kColours) {
    for (const float value : image.*field) json[key].push_back(as_written(value));
  }
  return json;
}

/// Finds the image processor's keys in places where transformers does not read them. As with a model's config, one
/// that differs from a stated value is a warning, and one that differs from a default an error.
struct StrayKeys {
  const Json& stated;
  std::string stated_in;
  const ImageSettings& image;
  Findings& findings;

  void check(const Json& object, const std::string& where, const std::string& stem = "") const {
    for (const auto& item : object.items()) {
      if (&object == &stated || item.value().is_object() || !would_change(item.key(), item.value())) continue;
      const std::string fix = fmt::format("Move it to {}, or delete it", stated_in);
      if (stated.value(item.key(), Json()).is_null()) {
        findings.add("misplaced-key", Severity::Error, where,
                     stem + item.key() + " stands where transformers does not read it", fix);
      } else {
        findings.add(
            "conflicting-keys", Severity::Warning, where,
            fmt::format("{}{} disagrees with {}, which wins, as it does in transformers", stem, item.key(), stated_in),
            fix);
      }
    }
  }

  void check_at_any_depth(const Json& object, const std::string& where, const std::string& stem = "") const {
    check(object, where, stem);
    for (const auto& item : object.items()) {
      // Videos have keys of the same names.
      if (item.value().is_object() && item.key() != "video_processor")
        check_at_any_depth(item.value(), where, stem + item.key() + ".");
    }
  }

  bool would_change(const std::string& key, const Json& value) const {
    const Json alone = {{key, value}};
    Findings own;
    ConfigReader reader(alone, "", own);
    ImageSettings changed = image;
    return !own.attempt("", [&] { read_processor(reader, changed); }) ||
           (reader.was_read(key) && processor_json(changed) != processor_json(image));
  }
};

void read_processor_files(const Checkpoint& checkpoint, const Json& config, ImageSettings& image, Findings& findings) {
  const auto path = [&](const char* name) { return checkpoint.where + "/" + name; };
  const Json outer = json_asset(checkpoint, kProcessorAsset), apart = json_asset(checkpoint, kPreprocessorAsset);
  ConfigReader processor(outer, path(kProcessorAsset), findings);
  const Json* nested = processor.is_null(kNestedKey) ? nullptr : processor.find(kNestedKey);
  if (nested != nullptr && !nested->is_object()) processor.refuse(kNestedKey, "is not an object");
  const Json* stated = nested != nullptr ? nested : &apart;
  const char* file = nested != nullptr ? kProcessorAsset : kPreprocessorAsset;
  const std::string home = nested != nullptr ? fmt::format("{} in {}", kNestedKey, file) : file;
  if (stated->empty()) {
    findings.add("no-image-processor", Severity::Warning, checkpoint.where,
                 "there is no config for the image processor, so its filter and tiling may not be the model's",
                 fmt::format("Copy {} and {} from the original model", kProcessorAsset, kPreprocessorAsset));
    // config.json repeats some of the processor's keys, which is better than nothing.
    stated = &config;
    file = "config.json";
  }
  ConfigReader reader(*stated, path(file), findings);
  read_processor(reader, image);

  const StrayKeys strays{*stated, stated == &config ? file : home, image, findings};
  strays.check_at_any_depth(outer, path(kProcessorAsset));
  strays.check_at_any_depth(apart, path(kPreprocessorAsset));
  strays.check(config, path("config.json"));
  if (processor.get<bool>("use_image_special_tokens") == false) {
    findings.add(
        "image-markers", Severity::Warning, checkpoint.where,
        "use_image_special_tokens is false, but an image gets them all the same, as in transformers 5 and llama.cpp",
        "Delete the key if the model was trained with them");
  }
}

/// Checkpoints that were made with this key lack the layers after it. transformers 5 runs all that there are.
void read_feature_layer(const Checkpoint& checkpoint, ConfigReader& config, VisionSettings& settings,
                        Findings& findings) {
  const int64_t layer = config.get<int64_t>("vision_feature_layer").value_or(-1);
  if (layer == -1) return;
  const std::string last = fmt::format(".encoder.layers.{}.", settings.layers - 1);
  if (std::ranges::any_of(checkpoint.tensors, [&](const Tensor& tensor) { return tensor.name.contains(last); })) {
    findings.add("feature-layer", Severity::Warning, checkpoint.where,
                 fmt::format("vision_feature_layer is {}, but all {} layers of the tower are run, as in transformers 5",
                             layer, settings.layers),
                 "If the model was trained without the last ones, remove their tensors");
    return;
  }
  if (layer >= 0 || layer < -settings.layers) config.refuse("vision_feature_layer", "does not count back to a layer");
  settings.layers += layer + 1;
}

void read_configs(const Checkpoint& checkpoint, Vision& vision, Findings& findings) {
  const Json json = json_asset(checkpoint, "config.json");
  ConfigReader config(json, checkpoint.where + "/config.json", findings);
  VisionSettings& settings = vision.settings;
  const std::string tower = "vision_config.";
  config.require_value(tower + "model_type", vision.family().tower_type);
  config.require_value(tower + "hidden_act", "gelu_pytorch_tanh");
  config.require_value(tower + "num_channels", Image::kChannels);
  config.require_value("projector_hidden_act", "gelu");
  for (const TowerSize& size : kTowerSizes) read_size(config, tower + size.config, size.most, settings.*size.field);
  read_size(config, tower + "num_patches", limits::kCropPatches, settings.positions);
  read_size(config, tower + "patch_size", limits::kPatchSide, settings.image.patch);
  read_size(config, "downsample_factor", limits::kPatchSide, settings.image.merge);
  read_size(config, "projector_hidden_size", limits::kDimension, settings.projector_inner);
  settings.epsilon = config.get<double>(tower + "layer_norm_eps").value_or(settings.epsilon);
  settings.projector_norm =
      config.get<bool>("projector_use_layernorm").value_or(!config.is_null("projector_use_layernorm"));
  settings.projector_bias = config.get<bool>("projector_bias").value_or(true);
  // Older configs have the second name.
  vision.image_token_id =
      config.get<int64_t>("image_token_id").value_or(config.get<int64_t>("image_token_index").value_or(396));
  const Json stated = json.value("vision_config", Json());
  for (const auto& item : stated.items()) {
    const std::string& key = item.key();
    const bool is_inert = is_inert_key(key) || key == "architectures" || key == "vision_use_head";
    if (!config.was_read(tower + key) && !is_inert && !item.value().is_null())
      config.report_unknown(tower + key, "this vision tower");
  }
  read_feature_layer(checkpoint, config, settings, findings);
  read_processor_files(checkpoint, json, settings.image, findings);
}

void read_keys(const Checkpoint& checkpoint, Vision& vision, Findings& findings) {
  const GgufMetadata& metadata = checkpoint.metadata;
  VisionSettings& settings = vision.settings;
  const auto refuse = [&](std::string_view key, std::string_view problem) {
    throw Error(checkpoint.where, fmt::format("{} {}", key, problem), "Convert the model again");
  };
  const auto size_of = [&](const char* key, int64_t most) {
    const int64_t value = metadata.integer(key).value_or(0);
    if (value < 1 || value > most) refuse(key, fmt::format("is missing, or not from 1 to {}", most));
    return value;
  };
  for (const TowerSize& size : kTowerSizes) settings.*size.field = size_of(size.gguf, size.most);
  settings.output = size_of(kOutputKey, limits::kDimension);
  settings.image.patch = size_of(kPatchKey, limits::kPatchSide);
  settings.image.merge = size_of(kMergeKey, limits::kPatchSide);
  settings.epsilon = metadata.real(kEpsilonKey).value_or(settings.epsilon);
  if (metadata.boolean("clip.use_gelu") != true) refuse("clip.use_gelu", "is not true, and only that is implemented");

  Json processor = parse_json_object(metadata.string(kTilingKey).value_or("{}"), checkpoint.where);
  for (const auto& [field, key] : kColours) {
    const std::string full = std::string("clip.vision.") + key;
    const GgufValue* value = metadata.find(full);
    if (value == nullptr) refuse(full, "is missing");
    processor[key] = to_json(*value);
  }
  if (const std::optional<std::string> name = metadata.string(kFilterKey)) {
    const auto* found = std::ranges::find(kFilterNames, *name);
    if (found == std::end(kFilterNames)) refuse(kFilterKey, fmt::format("is {:.60}, which is not implemented", *name));
    processor["resample"] = found - std::begin(kFilterNames);
  }
  ConfigReader config(processor, checkpoint.where, findings);
  read_processor(config, settings.image);
  for (const auto& item : processor.items()) {
    if (!config.was_read(item.key())) config.report_unknown(item.key(), kTilingKey);
  }
  Json optional = tiling_json(settings.image);
  optional["resample"] = nullptr;
  for (const auto& item : optional.items()) {
    if (!processor.contains(item.key())) vision.unstated.push_back(item.key());
  }
}

}  // namespace

void read_vision_settings(const Checkpoint& checkpoint, Vision& vision, Findings& findings) {
  (checkpoint.container == Container::Gguf ? read_keys : read_configs)(checkpoint, vision, findings);
  const VisionSettings& settings = vision.settings;
  if (settings.width % settings.heads != 0)
    throw Error(vision.where, "the vision tower's heads do not divide its width", "Correct the setting");
  if (!(settings.epsilon >= 0 && settings.epsilon < 1))
    throw Error(vision.where, "the epsilon of the vision tower's norms is not from 0 to 1", "Correct the setting");
}

std::string projector_type(const GgufMetadata& metadata) {
  if (metadata.string("general.architecture") != kProjectorArchitecture) return "";
  return metadata.string(kTypeKey).value_or("unnamed");
}

void write_vision_settings(const Vision& vision, GgufMetadata& metadata) {
  const VisionSettings& settings = vision.settings;
  const ImageSettings& image = settings.image;
  const auto set_size = [&](const char* key, int64_t value) { metadata.set(key, static_cast<uint32_t>(value)); };
  metadata.set("general.architecture", std::string(kProjectorArchitecture));
  metadata.set("general.type", std::string("mmproj"));
  metadata.set(kTypeKey, std::string(vision.family().gguf_projector));
  metadata.set("clip.has_vision_encoder", true);
  metadata.set("clip.use_gelu", true);
  for (const TowerSize& size : kTowerSizes) set_size(size.gguf, settings.*size.field);
  set_size(kOutputKey, settings.output);
  set_size("clip.vision.image_size", std::llround(std::sqrt(settings.positions)) * image.patch);
  set_size(kPatchKey, image.patch);
  set_size(kMergeKey, image.merge);
  metadata.set(kEpsilonKey, settings.epsilon);
  for (const auto& [field, key] : kColours) {
    metadata.set(std::string("clip.vision.") + key,
                 GgufArray(std::vector<float>((image.*field).begin(), (image.*field).end())));
  }
  // What the source left open stays open.
  if (!std::ranges::contains(vision.unstated, "resample"))
    metadata.set(kFilterKey, std::string(kFilterNames[std::to_underlying(image.filter)]));
  Json tiling = tiling_json(image);
  for (const std::string& key : vision.unstated) tiling.erase(key);
  metadata.set(kTilingKey, dump_json(tiling));
}

Json write_vision_config(const Vision& vision) {
  const VisionSettings& settings = vision.settings;
  Json tower = {{"model_type", vision.family().tower_type},
                {"num_patches", settings.positions},
                {"patch_size", settings.image.patch},
                {"layer_norm_eps", as_written(settings.epsilon)},
                {"vision_use_head", false}};
  for (const TowerSize& size : kTowerSizes) tower[size.config] = settings.*size.field;
  return {{"architectures", Json::array({vision.wrapper->class_name})},
          {"model_type", vision.wrapper->model_type},
          {"downsample_factor", settings.image.merge},
          {"projector_hidden_size", settings.projector_inner},
          {"projector_use_layernorm", settings.projector_norm},
          {"projector_bias", settings.projector_bias},
          {"vision_config", tower}};
}

Json write_processor_config(const Vision& vision) {
  Json inner = processor_json(vision.settings.image);
  inner["image_processor_type"] = vision.family().image_processor_class;
  return {{"processor_class", vision.family().processor_class}, {kNestedKey, inner}};
}

}  // namespace lfm
