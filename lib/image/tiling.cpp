#include "lib/image/tiling.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

/// Each side as the nearest multiple of `step`, halves to even.
Extent snapped(Extent size, int64_t step, int64_t least) {
  const auto snap = [&](double side) { return std::max<int64_t>(std::llrint(side / step) * step, least); };
  return {snap(size.width), snap(size.height)};
}

/// Whole tokens, within the settings' range, in nearly the image's shape.
Extent fitted(Extent size, const ImageSettings& settings) {
  const int64_t step = settings.token_side();
  const Extent near = snapped(size, step, step);
  const double area = size.area(), least = settings.min_tokens * step * step, most = settings.max_tokens * step * step;
  if (near.area() >= least && near.area() <= most) return near;
  const auto fit = [&](double side) {
    const double tokens = near.area() > most ? std::floor(side / std::sqrt(area / most) / step)
                                             : std::ceil(side * std::sqrt(least / area) / step);
    return std::max<int64_t>(tokens, 1) * step;
  };
  return {fit(size.width), fit(size.height)};
}

/// The grid that is nearest in shape. Of two alike, the larger wins if the image would fill half of it.
Extent nearest_grid(Extent size, const ImageSettings& settings) {
  const auto aspect = [](Extent extent) { return static_cast<double>(extent.width) / extent.height; };
  Extent best;
  double best_gap = HUGE_VAL;
  for (int64_t tiles = settings.min_tiles; tiles <= settings.max_tiles; ++tiles) {
    for (int64_t across = 1; across <= tiles; ++across) {
      if (tiles % across != 0) continue;
      const Extent grid{across, tiles / across};
      const double gap = std::abs(aspect(size) - aspect(grid));
      if (gap < best_gap || (gap == best_gap && 2 * size.area() > tiles * settings.tile * settings.tile)) best = grid;
      best_gap = std::min(best_gap, gap);
    }
  }
  return best;
}

}  // namespace

Tiling choose_tiling(Extent size, const ImageSettings& settings) {
  const int64_t step = settings.token_side();
  const bool is_large =
      snapped(size, step, settings.patch).area() > settings.max_tokens * step * step * settings.tolerance;
  if (!is_large || !settings.splits || settings.max_tiles == 1) return {{}, fitted(size, settings)};
  const Extent grid = nearest_grid(size, settings);
  if (grid.area() == 1) return {{}, Extent{settings.tile, settings.tile}};
  return {grid, settings.thumbnail ? std::optional(fitted(size, settings)) : std::nullopt};
}

std::vector<Image> cut_crops(const Image& image, const Tiling& tiling, const ImageSettings& settings,
                             ThreadPool& pool) {
  if (tiling.whole && tiling.whole->area() > limits::kCropPatches * settings.patch * settings.patch) {
    throw Error(image.where, fmt::format("{} x {} pixels are too thin a strip", image.size.width, image.size.height),
                "Cut the image into pieces");
  }
  std::vector<Image> crops;
  if (const Extent grid = tiling.grid; grid.area() > 0) {
    const int64_t side = settings.tile;
    const Image sheet = resize(image, {grid.width * side, grid.height * side}, settings.filter, pool);
    for (int64_t i = 0; i < grid.area(); ++i) {
      Image& tile = crops.emplace_back(Image::blank(image.where, {side, side}));
      for (int64_t y = 0; y < side; ++y)
        std::copy_n(sheet.row(i / grid.width * side + y) + i % grid.width * tile.row_bytes(), tile.row_bytes(),
                    tile.row(y));
    }
  }
  if (tiling.whole) crops.push_back(resize(image, *tiling.whole, settings.filter, pool));
  return crops;
}

}  // namespace lfm
