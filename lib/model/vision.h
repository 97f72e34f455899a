// A vision tower and its projector, which turn an image into rows that stand in for tokens.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/image/tiling.h"
#include "lib/model/model.h"

namespace lfm {

// clang-format off
enum class VisionPart : uint8_t {
  Patches, Positions,
  AttentionNorm, Query, Key, Value, AttentionOut, FeedForwardNorm, Up, Down,
  FinalNorm, ProjectorNorm, ProjectorUp, ProjectorDown,
  Unused,  ///< Kept where transformers would miss it.
};
// clang-format on

/// A kind of tower as data. A family's `Wrapper` points to one.
struct VisionFamily {
  struct Name {
    VisionPart part;
    /// Without ".weight" or ".bias". `{}` is the layer's number.
    std::string_view checkpoint, gguf;
  };

  std::string_view tower_type, gguf_projector, processor_class, image_processor_class;
  std::vector<Name> names;
  std::string_view unused_prefix;
  std::string_view optional_level;  ///< A part of the checkpoint's names that some lack.
  /// A prompt holds `image_token` where an image goes. `tile_token` takes a row and a column, each from 1.
  std::string_view image_token, start_token, end_token, tile_token, thumbnail_token;
};

const VisionFamily& lfm2_vision();

/// The defaults are transformers'.
struct VisionSettings {
  int64_t layers = 12, width = 768, inner = 3072, heads = 12;
  int64_t positions = 256;  ///< A square table, which is resized to each crop.
  int64_t projector_inner = 2560, output = 0;
  float epsilon = 1e-6F;
  bool projector_norm = true, projector_bias = true;
  ImageSettings image;

  int64_t patch_values() const { return image.patch * image.patch * Image::kChannels; }
  int64_t merged_width() const { return width * image.merge * image.merge; }
};

struct VisionWeight {
  VisionPart part;
  int layer;
  bool is_bias;
  Tensor tensor;
  Type stored = tensor.type;

  /// Whether it is one of the large matrices.
  bool is_quantizable() const {
    return tensor.shape.size() == 2 && part > VisionPart::Positions && part != VisionPart::Unused;
  }
};

struct Vision {
  std::string where;
  const Wrapper* wrapper = nullptr;
  VisionSettings settings;
  std::vector<VisionWeight> weights;
  /// The patch matrix takes one colour after another, as in a GGUF, and not one pixel after another.
  bool planar = false;
  std::optional<int64_t> image_token_id;  ///< A GGUF has none.
  /// Keys of the processor's config that the file does not state, because llama.cpp's converter drops them.
  std::vector<std::string> unstated;

  const VisionFamily& family() const { return *wrapper->vision; }
  const Tensor* find(VisionPart part, int layer = kNoLayer, bool is_bias = false) const;
};

/// The wrapper that has a tower, by its `model_type`, or else by its name in an mmproj file. Null if there is none.
const Wrapper* find_vision_wrapper(std::string_view name, bool in_gguf);

/// Of a folder or bundle, or of an mmproj file. `output` is the language model's width, if that is known.
/// Reads headers and configs only. Throws where it cannot go on.
Vision describe_vision(const Checkpoint& checkpoint, const Wrapper& wrapper, std::optional<int64_t> output,
                       Findings& findings);

/// With zeros for biases that the projector lacks.
Vision with_projector_biases(Vision vision);
/// With a container's names and order of values, and in a GGUF with those biases. Only views are made.
Vision in_container_form(Vision vision, Container container);
/// The shape that the container gives one of the weights.
Shape stored_shape(const Vision& vision, const VisionWeight& weight);

/// The token that marks an image's place. Throws if the tokenizer lacks it, or if the config names another.
TokenId image_token_of(const Vision& vision, const Vocabulary& vocabulary);

/// The special tokens before each crop of an image, and last those after all of them.
std::vector<std::string> markers_of(const Vision& vision, const Tiling& tiling);

}  // namespace lfm
