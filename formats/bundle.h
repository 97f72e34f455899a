// lfmtool's own container: a valid safetensors file that also holds block types, checksums and a model's small files.
// docs/bundle-format.md specifies it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/safetensors.h"

namespace lfm {

struct BundleInfo {
  std::string source, revision;
  std::string recipe_name, recipe;
  std::string adapters;  ///< Those merged into the source, one a line.
};

/// One tensor or asset.
struct BundleEntry {
  Tensor tensor;  ///< Its name, type, shape and size when decompressed.
  uint64_t stored_bytes = 0;
  uint64_t checksum = 0;     ///< Of the stored bytes.
  uint64_t frame_bytes = 0;  ///< Zero unless it is compressed.
  uint64_t stored_offset = 0;
};

/// The start of the name under which an asset, such as "config.json", is stored as bytes.
inline constexpr std::string_view kAssetPrefix = "lfm.asset/";

struct Bundle {
  SourcePtr file;
  BundleInfo info;
  /// In the order of their data. Compressed ones are views that decompress as they are read.
  std::vector<BundleEntry> entries;
};

bool is_bundle(const SafetensorsFile& file);
Bundle read_bundle(const SourcePtr& source, const SafetensorsFile& file);

/// A size that the header fits in whatever the sizes and checksums turn out to be, with room for a few more assets.
uint64_t bundle_header_room(const BundleInfo& info, std::vector<BundleEntry> entries);
/// The header, exactly `room` bytes long, for entries whose stored bytes follow it in order.
std::string bundle_header(const BundleInfo& info, std::span<const BundleEntry> entries, uint64_t room);

uint64_t checksum_of(const ByteSource& source, uint64_t offset, uint64_t size);

/// Reads the entry's stored bytes, and throws if they do not have its checksum.
void require_checksum(const Bundle& bundle, const BundleEntry& entry);

}  // namespace lfm
