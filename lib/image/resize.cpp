#include "lib/image/resize.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lfm {
namespace {

double reach_of(Filter filter) { return filter == Filter::Bilinear ? 1 : filter == Filter::Bicubic ? 2 : 3; }

double weight_at(Filter filter, double x) {
  if (x >= reach_of(filter)) return 0;
  if (filter == Filter::Bilinear) return 1 - x;
  if (filter == Filter::Bicubic) return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2;
  const auto sinc = [](double turns) {
    return turns == 0 ? 1 : std::sin(turns * std::numbers::pi) / (turns * std::numbers::pi);
  };
  return sinc(x) * sinc(x / 3);
}

/// What one output takes from the inputs along an axis.
template <class Weight>
struct Window {
  int64_t first;
  std::vector<Weight> weights;
};

std::vector<Window<double>> windows_of(int64_t from, int64_t to, Filter filter) {
  const double scale = static_cast<double>(from) / static_cast<double>(to), stretch = std::max(scale, 1.0),
               reach = reach_of(filter) * stretch;
  std::vector<Window<double>> windows(to);
  for (int64_t i = 0; i < to; ++i) {
    const double centre = scale * (i + 0.5);
    Window<double>& window = windows[i];
    window.first = std::max<int64_t>(std::floor(centre - reach + 0.5), 0);
    double total = 0;
    for (int64_t at = window.first; at < std::min<int64_t>(std::floor(centre + reach + 0.5), from); ++at)
      total += window.weights.emplace_back(weight_at(filter, std::abs(at - centre + 0.5) / stretch));
    for (double& weight : window.weights) weight /= total;
  }
  return windows;
}

/// Windows in fixed point, with as many bits as the largest weight leaves.
struct FixedWindows {
  FixedWindows(int64_t from, int64_t to, Filter filter) {
    const std::vector<Window<double>> exact = windows_of(from, to, filter);
    double largest = 0;
    for (const Window<double>& window : exact) largest = std::max(largest, std::ranges::max(window.weights));
    while (bits < 22 && std::round(std::ldexp(largest, bits + 1)) < 1 << 15) ++bits;
    for (const Window<double>& window : exact) {
      std::vector<int16_t>& weights = all.emplace_back(Window<int16_t>{window.first}).weights;
      for (const double weight : window.weights)
        weights.push_back(static_cast<int16_t>(std::lround(std::ldexp(weight, bits))));
    }
  }

  uint8_t level_of(int32_t sum) const { return std::clamp((sum + (1 << (bits - 1))) >> bits, 0, 255); }

  int bits = 0;
  std::vector<Window<int16_t>> all;
};

Image resize_rows(const Image& image, int64_t width, Filter filter, ThreadPool& pool) {
  Image result = Image::blank(image.where, {width, image.size.height});
  const FixedWindows windows(image.size.width, width, filter);
  pool.for_each(image.size.height, [&](int64_t y, int /*thread*/) {
    uint8_t* out = result.row(y);
    for (const Window<int16_t>& window : windows.all) {
      const uint8_t* in = image.row(y) + window.first * Image::kChannels;
      int32_t sums[Image::kChannels] = {};
      for (const int16_t weight : window.weights) {
        for (int32_t& sum : sums) sum += weight * *in++;
      }
      for (const int32_t sum : sums) *out++ = windows.level_of(sum);
    }
  });
  return result;
}

Image resize_columns(const Image& image, int64_t height, Filter filter, ThreadPool& pool) {
  Image result = Image::blank(image.where, {image.size.width, height});
  const FixedWindows windows(image.size.height, height, filter);
  pool.for_each(height, [&](int64_t y, int /*thread*/) {
    std::vector<int32_t> sums(image.row_bytes());
    const uint8_t* in = image.row(windows.all[y].first);
    for (const int16_t weight : windows.all[y].weights) {
      for (int32_t& sum : sums) sum += weight * *in++;
    }
    std::ranges::transform(sums, result.row(y), [&](int32_t sum) { return windows.level_of(sum); });
  });
  return result;
}

}  // namespace

Image resize(const Image& image, Extent size, Filter filter, ThreadPool& pool) {
  return resize_columns(resize_rows(image, size.width, filter, pool), size.height, filter, pool);
}

std::vector<float> resize(std::span<const float> grid, Extent from, Extent to) {
  const int64_t depth = std::ssize(grid) / from.area();
  const auto across = windows_of(from.width, to.width, Filter::Bilinear),
             down = windows_of(from.height, to.height, Filter::Bilinear);
  std::vector<float> result(to.area() * depth);
  for (int64_t point = 0; point < to.area(); ++point) {
    const Window<double>&rows = down[point / to.width], &columns = across[point % to.width];
    float* out = &result[point * depth];
    for (int64_t y = 0; y < std::ssize(rows.weights); ++y) {
      for (int64_t x = 0; x < std::ssize(columns.weights); ++x) {
        const auto weight = static_cast<float>(rows.weights[y] * columns.weights[x]);
        const float* in = &grid[((rows.first + y) * from.width + columns.first + x) * depth];
        for (int64_t i = 0; i < depth; ++i) out[i] += weight * in[i];
      }
    }
  }
  return result;
}

}  // namespace lfm
