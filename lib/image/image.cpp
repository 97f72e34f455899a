#include "lib/image/image.h"

#include <fmt/core.h>
#include <spng.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <memory>

// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
//
#include <jerror.h>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kExifPrefix = "Exif\0\0"sv;

Error damaged(const std::string& where, std::string_view format, std::string_view reason) {
  return {where, fmt::format("the {} cannot be decoded ({})", format, reason), "Download or save the image again"};
}

/// The orientation tag of a TIFF directory. Cameras write damaged ones, which count as upright.
int orientation_in(std::string_view tiff) {
  if (tiff.starts_with(kExifPrefix)) tiff.remove_prefix(kExifPrefix.size());
  const bool little = tiff.starts_with("II");
  const auto number = [&](uint64_t at, uint64_t size) {
    uint64_t value = 0;
    for (uint64_t i = 0; i < size && at + size <= tiff.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(tiff[at + (little ? size - 1 - i : i)]);
    return value;
  };
  constexpr uint64_t kMagic = 42, kOrientation = 0x112, kLong = 4, kEntryBytes = 12;
  if (number(2, 2) != kMagic) return 1;
  const uint64_t directory = number(4, 4);
  for (uint64_t i = 0; i < number(directory, 2); ++i) {
    const uint64_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) == kOrientation)
      return static_cast<int>(number(entry + 8, number(entry + 2, 2) == kLong ? 4 : 2));
  }
  return 1;
}

Image upright(Image stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool swaps = orientation >= 5;
  const bool flips_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flips_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const Extent size = stored.size;
  Image image = Image::blank(stored.where, swaps ? Extent{size.height, size.width} : size);
  for (int64_t y = 0; y < size.height; ++y) {
    for (int64_t x = 0; x < size.width; ++x) {
      const int64_t across = flips_x ? size.width - 1 - x : x, down = flips_y ? size.height - 1 - y : y;
      std::copy_n(stored.row(y) + x * Image::kChannels, Image::kChannels,
                  image.row(swaps ? across : down) + (swaps ? down : across) * Image::kChannels);
    }
  }
  return image;
}

/// libjpeg reports an error by jumping out, so all that has a destructor lives in this object.
class JpegReader {
 public:
  JpegReader() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = [](j_common_ptr info, int /*level*/) {
      // After these the library makes pixels up. Its other warnings are about harmless oddities.
      constexpr int kLosses[] = {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC};
      if (std::ranges::contains(kLosses, info->err->msg_code)) fail(info);
    };
    monitor_.progress_monitor = [](j_common_ptr info) {
      if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number > limits::kJpegScans)
        ERREXIT1(info, JERR_BAD_SCAN_SCRIPT, limits::kJpegScans);
    };
  }
  ~JpegReader() { jpeg_destroy_decompress(&info_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  Image read(std::string_view content, const std::string& where) {
    if (setjmp(escape_) != 0) throw damaged(where, "JPEG", message_);
    decode(content, where);
    return upright(std::move(image_), orientation_);
  }

 private:
  static void fail(j_common_ptr info) {
    auto* reader = static_cast<JpegReader*>(info->client_data);
    info->err->format_message(info, reader->message_);
    std::longjmp(reader->escape_, 1);
  }

  void decode(std::string_view content, const std::string& where) {
    jpeg_create_decompress(&info_);
    info_.progress = &monitor_;
    jpeg_mem_src(&info_, reinterpret_cast<const uint8_t*>(content.data()), content.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (!data.starts_with(kExifPrefix)) continue;
      orientation_ = orientation_in(data);
      break;
    }
    image_ = Image::blank(where, {info_.image_width, info_.image_height});
    const bool is_inked = info_.num_components == 4;
    info_.out_color_space = is_inked ? JCS_CMYK : JCS_RGB;
    inks_.resize(4 * image_.size.width);
    jpeg_start_decompress(&info_);
    for (int64_t y = 0; y < image_.size.height; ++y) {
      JSAMPROW row = is_inked ? inks_.data() : image_.row(y);
      jpeg_read_scanlines(&info_, &row, 1);
      // Inks are stored inverted, as the light that each lets through.
      for (int64_t i = 0; is_inked && i < image_.row_bytes(); ++i) {
        const uint8_t* pixel = &inks_[i / Image::kChannels * 4];
        image_.row(y)[i] = (pixel[i % Image::kChannels] * pixel[3] + 127) / 255;
      }
    }
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr monitor_{};
  std::jmp_buf escape_{};
  char message_[JMSG_LENGTH_MAX] = {};
  Image image_;
  std::vector<uint8_t> inks_;
  int orientation_ = 1;
};

Image read_png(std::string_view content, const std::string& where) {
  const std::unique_ptr<spng_ctx, decltype(&spng_ctx_free)> owner(spng_ctx_new(0), spng_ctx_free);
  spng_ctx* png = owner.get();
  const auto require = [&](int status) {
    if (status != 0) throw damaged(where, "PNG", spng_strerror(status));
  };
  require(spng_set_chunk_limits(png, limits::kPngChunkBytes, limits::kPngChunkBytes));
  require(spng_set_png_buffer(png, content.data(), content.size()));
  spng_ihdr header{};
  require(spng_get_ihdr(png, &header));
  Image image = Image::blank(where, {header.width, header.height});
  require(spng_decode_image(png, image.values.data(), image.values.size(), SPNG_FMT_RGB8, 0));
  spng_decode_chunks(png);  // The EXIF chunk may follow the pixels, which are whole whatever else does.
  spng_exif exif{};
  return upright(std::move(image), spng_get_exif(png, &exif) == 0 ? orientation_in({exif.data, exif.length}) : 1);
}

}  // namespace

Image Image::blank(std::string where, Extent size) {
  if (size.width > limits::kImagePixels / std::max<int64_t>(size.height, 1)) {
    throw Error(
        std::move(where),
        fmt::format("{} x {} pixels are more than the limit of {}", size.width, size.height, limits::kImagePixels),
        "Scale the image down");
  }
  return {std::move(where), size, std::vector<uint8_t>(size.area() * kChannels)};
}

Image read_image(const ByteSource& file) {
  if (file.size() > limits::kImageBytes) throw Error(file.name(), "this is too large for an image", "Scale it down");
  std::string content(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(content)));
  if (content.starts_with("\xFF\xD8")) return JpegReader().read(content, file.name());
  if (content.starts_with("\x89PNG")) return read_png(content, file.name());
  reject_lfs_pointer(file, content);
  throw Error(file.name(), "this is neither a JPEG nor a PNG", "Save the image in one of these formats");
}

}  // namespace lfm
