// Antialiased resampling, with PyTorch's arithmetic.
#pragma once

#include <span>
#include <vector>

#include "lib/image/image.h"
#include "lib/support/thread_pool.h"

namespace lfm {

/// The values are those of `resample` in a processor's config.
enum class Filter : uint8_t { Lanczos = 1, Bilinear, Bicubic };

/// Rows and then columns, each rounded to 8 bits.
Image resize(const Image& image, Extent size, Filter filter, ThreadPool& pool);

/// Bilinearly, for a grid that has equally many floats at each point.
std::vector<float> resize(std::span<const float> grid, Extent from, Extent to);

}  // namespace lfm
