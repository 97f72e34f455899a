#include "formats/bundle.h"

#include <fmt/core.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "formats/error.h"
#include "formats/frames.h"
#include "formats/json.h"
#include "formats/large_json.h"
#include "formats/limits.h"

namespace lfm {
namespace {

constexpr const char* kVersionKey = "lfm.version";
constexpr const char* kVersion = "1";
constexpr const char* kTensorsKey = "lfm.tensors";
constexpr std::pair<const char*, std::string BundleInfo::*> kInfoKeys[] = {
    {"lfm.source", &BundleInfo::source},
    {"lfm.revision", &BundleInfo::revision},
    {"lfm.adapters", &BundleInfo::adapters},
    {"lfm.recipe_name", &BundleInfo::recipe_name},
    {"lfm.recipe", &BundleInfo::recipe}};
constexpr uint64_t kPage = 4096;

[[noreturn]] void damaged(const ByteSource& source, const std::string& cause) {
  throw Error(source.name(), cause, "The bundle is damaged: download or convert it again");
}

/// The entry as a plain safetensors reader sees it.
Tensor as_stored(const BundleEntry& entry) {
  const Tensor& tensor = entry.tensor;
  if (entry.frame_bytes == 0 && !is_quantized(tensor.type)) return tensor;
  return {tensor.name, Type::U8, {static_cast<int64_t>(entry.stored_bytes)}, nullptr, 0, entry.stored_bytes};
}

std::string header_aligned_to(const BundleInfo& info, std::span<const BundleEntry> entries, uint64_t alignment) {
  StringMap metadata = {{kVersionKey, kVersion}};
  for (const auto& [key, field] : kInfoKeys) metadata[key] = info.*field;
  Json list = Json::array();
  std::vector<Tensor> stored;
  for (const BundleEntry& entry : entries) {
    list.push_back({entry.tensor.name, name_of(entry.tensor.type), entry.tensor.shape,
                    fmt::format("{:016x}", entry.checksum), entry.frame_bytes});
    stored.push_back(as_stored(entry));
  }
  metadata[kTensorsKey] = dump_json(list);
  return safetensors_header(stored, metadata, alignment);
}

BundleEntry read_entry(simdjson::dom::array fields, const Tensor& stored) {
  const ByteSource& source = *stored.source;
  BundleEntry entry{.tensor = stored,
                    .stored_bytes = stored.bytes,
                    .frame_bytes = uint64_t(fields.at(4)),
                    .stored_offset = stored.offset};
  Tensor& tensor = entry.tensor;
  tensor.type = type_named(std::string_view(fields.at(1))).value_or(Type::Unknown);
  tensor.shape.clear();
  for (const simdjson::dom::element size : simdjson::dom::array(fields.at(2))) tensor.shape.push_back(int64_t(size));
  tensor.bytes = checked_bytes(tensor, source.name());
  entry.checksum = std::strtoull(fields.at(3).get_c_str(), nullptr, 16);
  const Tensor expected = as_stored(entry);
  if (std::string_view(fields.at(0)) != stored.name || tensor.type == Type::Unknown ||
      tensor.shape.size() > limits::kTensorRank || expected.type != stored.type || expected.shape != stored.shape ||
      (entry.frame_bytes == 0 && tensor.bytes != stored.bytes)) {
    damaged(source, "the two descriptions of tensor " + stored.name + " disagree");
  }
  if (entry.frame_bytes != 0) {
    tensor.source = open_frames(stored, tensor.type, tensor.bytes, entry.frame_bytes);
    tensor.offset = 0;
  }
  return entry;
}

}  // namespace

bool is_bundle(const SafetensorsFile& file) { return file.metadata.contains(kVersionKey); }

Bundle read_bundle(const SourcePtr& source, const SafetensorsFile& file) {
  if (const std::string& version = file.metadata.at(kVersionKey); version != kVersion) {
    throw Error(source->name(),
                fmt::format("the bundle has version {:.20}, and this lfmtool reads version {}", version, kVersion),
                "Update lfmtool");
  }
  const auto text = [&](const char* key) -> const std::string& {
    if (!file.metadata.contains(key)) damaged(*source, fmt::format("the header lacks {}", key));
    return file.metadata.at(key);
  };
  Bundle bundle{source};
  for (const auto& [key, field] : kInfoKeys) bundle.info.*field = text(key);
  std::unordered_map<std::string_view, const Tensor*> unlisted;
  for (const Tensor& tensor : file.tensors) unlisted.emplace(tensor.name, &tensor);
  try {
    simdjson::dom::parser parser;
    const simdjson::dom::array list = parser.parse(text(kTensorsKey));
    for (const simdjson::dom::element fields : list) {
      const auto stored = unlisted.extract(std::string_view(fields.at(0)));
      if (!stored) damaged(*source, "the header lists a tensor that the file does not hold");
      bundle.entries.push_back(read_entry(fields, *stored.mapped()));
    }
  } catch (const simdjson::simdjson_error& error) {
    damaged(*source, fmt::format("the list of tensors is malformed ({})", fault_of(error)));
  }
  if (!unlisted.empty()) damaged(*source, "the file holds a tensor that its header does not list");
  return bundle;
}

uint64_t bundle_header_room(const BundleInfo& info, std::vector<BundleEntry> entries) {
  // Compression makes nothing twice as long, so these numbers have at least as many digits as the final ones.
  for (BundleEntry& entry : entries)
    entry.stored_bytes = entry.frame_bytes == 0 ? entry.tensor.bytes : 2 * entry.tensor.bytes + kPage;
  return header_aligned_to(info, entries, kPage).size() + kPage;
}

std::string bundle_header(const BundleInfo& info, std::span<const BundleEntry> entries, uint64_t room) {
  std::string header = header_aligned_to(info, entries, room);
  if (header.size() != room) throw std::logic_error("a bundle's header outgrew its room");
  return header;
}

uint64_t checksum_of(const ByteSource& source, uint64_t offset, uint64_t size) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  std::vector<std::byte> buffer(std::min<uint64_t>(size, 1 << 20));
  for (uint64_t done = 0; done < size; done += buffer.size()) {
    buffer.resize(std::min<uint64_t>(buffer.size(), size - done));
    source.read(offset + done, buffer);
    XXH3_64bits_update(&state, buffer.data(), buffer.size());
  }
  return XXH3_64bits_digest(&state);
}

void require_checksum(const Bundle& bundle, const BundleEntry& entry) {
  if (checksum_of(*bundle.file, entry.stored_offset, entry.stored_bytes) != entry.checksum) {
    damaged(*bundle.file, entry.tensor.name + " does not match its checksum");
  }
}

}  // namespace lfm
