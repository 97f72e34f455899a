// Cuts an image into the crops that a vision tower takes.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "lib/image/resize.h"

namespace lfm {

/// The defaults are transformers'.
struct ImageSettings {
  int64_t patch = 16;  ///< Pixels along a patch's side.
  int64_t merge = 2;   ///< Patches along a token's side.
  int64_t tile = 512, min_tiles = 2, max_tiles = 10;
  /// Of an image that is not tiled, and of a thumbnail.
  int64_t min_tokens = 64, max_tokens = 256;
  /// An image is tiled if it has this many times the pixels of `max_tokens`.
  double tolerance = 2;
  bool splits = true, thumbnail = true;
  Filter filter = Filter::Bilinear;
  /// A level becomes (level / 255 - mean) / deviation.
  std::array<float, Image::kChannels> mean = {0.5F, 0.5F, 0.5F}, deviation = {0.5F, 0.5F, 0.5F};

  int64_t token_side() const { return patch * merge; }
};

struct Tiling {
  /// How many tiles there are across and down. None, for a small image.
  Extent grid;
  /// The size at which the whole image is taken, after any tiles.
  std::optional<Extent> whole;
};

Tiling choose_tiling(Extent size, const ImageSettings& settings);

/// The tiles row by row, and then the whole.
std::vector<Image> cut_crops(const Image& image, const Tiling& tiling, const ImageSettings& settings, ThreadPool& pool);

}  // namespace lfm
