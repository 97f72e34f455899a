// JPEG and PNG files as upright pixels.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/byte_source.h"

namespace lfm {

struct Extent {
  int64_t width = 0, height = 0;

  int64_t area() const { return width * height; }
  bool operator==(const Extent&) const = default;
};

struct Image {
  static constexpr int64_t kChannels = 3;

  std::string where;
  Extent size;
  /// Red, green and blue of each pixel, row by row.
  std::vector<uint8_t> values;

  /// All black. Throws if it would have too many pixels.
  static Image blank(std::string where, Extent size);

  int64_t row_bytes() const { return size.width * kChannels; }
  const uint8_t* row(int64_t y) const { return values.data() + y * row_bytes(); }
  uint8_t* row(int64_t y) { return values.data() + y * row_bytes(); }
};

/// Goes by the content, not the name. As transformers does, it applies the EXIF orientation, drops alpha and ignores
/// colour profiles.
Image read_image(const ByteSource& file);

}  // namespace lfm
