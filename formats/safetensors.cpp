#include "formats/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/error.h"
#include "formats/json.h"
#include "formats/large_json.h"
#include "formats/limits.h"

namespace lfm {
namespace {

constexpr uint64_t kLengthBytes = 8;
constexpr const char* kDownloadAgain = "Download or save the file again";

uint64_t read_header_length(const ByteSource& source) {
  std::string head(std::min<uint64_t>(source.size(), 32), '\0');
  source.read(0, std::as_writable_bytes(std::span(head)));
  reject_lfs_pointer(source, head);
  if (head.size() <= kLengthBytes) throw Error(source.name(), "the file is too short to hold a header", kDownloadAgain);
  if (head[kLengthBytes] != '{') {
    throw Error(source.name(), "the file has no safetensors, PyTorch or GGUF header",
                "Give a model's folder, a .safetensors, .pt, .gguf or .lfm file, or a Hub name");
  }
  uint64_t length = 0;
  std::memcpy(&length, head.data(), kLengthBytes);
  if (length > std::min(limits::kSafetensorsHeaderBytes, source.size() - kLengthBytes)) {
    throw Error(source.name(),
                fmt::format("the header claims {} bytes in a file of {}, so the file is truncated or damaged", length,
                            source.size()),
                kDownloadAgain);
  }
  return length;
}

Tensor read_entry(std::string_view name, simdjson::dom::element entry, const SourcePtr& source) {
  Tensor tensor{.name = std::string(name), .source = source};
  const std::optional<Type> type = type_named(std::string_view(entry["dtype"]));
  tensor.type = type && info(*type).in_safetensors ? *type : Type::Unknown;
  const simdjson::dom::array shape = entry["shape"], offsets = entry["data_offsets"];
  if (shape.size() > limits::kTensorRank || offsets.size() != 2)
    throw simdjson::simdjson_error(simdjson::INCORRECT_TYPE);
  tensor.shape.reserve(shape.size());
  for (const simdjson::dom::element size : shape) tensor.shape.push_back(int64_t(size));
  tensor.offset = uint64_t(offsets.at(0));
  const auto end = uint64_t(offsets.at(1));
  tensor.bytes = end - tensor.offset;
  const uint64_t expected = checked_bytes(tensor, source->name());
  if (end < tensor.offset || (tensor.type != Type::Unknown && tensor.bytes != expected)) {
    throw Error(source->name(),
                fmt::format("the offsets of tensor {} do not span the {} bytes that its shape needs", name, expected),
                kDownloadAgain);
  }
  return tensor;
}

/// Sorts the tensors by position and makes their offsets absolute.
void place(std::vector<Tensor>& tensors, uint64_t data_start, const ByteSource& source) {
  std::ranges::sort(tensors, {}, [](const Tensor& tensor) { return std::pair(tensor.offset, tensor.bytes); });
  uint64_t end = 0;
  for (Tensor& tensor : tensors) {
    if (tensor.offset != end) {
      throw Error(source.name(),
                  fmt::format("the offsets of tensor {} {}", tensor.name,
                              tensor.offset < end ? "overlap another tensor's" : "leave a gap before it"),
                  kDownloadAgain);
    }
    end += tensor.bytes;
    tensor.offset += data_start;
  }
  const uint64_t available = source.size() - data_start;
  if (end != available) {
    throw Error(source.name(),
                fmt::format("the file is {}: its tensors need {} bytes and it holds {}",
                            end > available ? "truncated" : "too long", end, available),
                kDownloadAgain);
  }
}

}  // namespace

SafetensorsFile read_safetensors(const SourcePtr& source) {
  const uint64_t length = read_header_length(*source);
  simdjson::padded_string text(length);
  source->read(kLengthBytes, std::as_writable_bytes(std::span(text.data(), length)));
  SafetensorsFile file;
  try {
    simdjson::dom::parser parser;
    const simdjson::dom::object header = parser.parse(text);
    if (header.size() > limits::kTensors)
      throw Error(source->name(), "the header lists more tensors than any real model has", kDownloadAgain);
    file.tensors.reserve(header.size());
    for (const auto [name, entry] : header) {
      if (name != "__metadata__") {
        file.tensors.push_back(read_entry(name, entry, source));
      } else if (!entry.is_null()) {
        for (const auto [key, value] : simdjson::dom::object(entry))
          file.metadata.emplace(key, std::string_view(value));
      }
    }
  } catch (const simdjson::simdjson_error& error) {
    throw Error(source->name(), fmt::format("the safetensors header is malformed ({})", fault_of(error)),
                kDownloadAgain);
  }
  require_unique_names(file.tensors, source->name());
  place(file.tensors, kLengthBytes + length, *source);
  return file;
}

std::string safetensors_header(std::span<const Tensor> tensors, const StringMap& metadata, size_t alignment) {
  std::string text = std::string(kLengthBytes, '\0') + R"({"__metadata__":)" + dump_json(metadata);
  uint64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    const Json entry = {
        {"dtype", name_of(tensor.type)}, {"shape", tensor.shape}, {"data_offsets", {offset, offset + tensor.bytes}}};
    text += "," + dump_json(tensor.name) + ":" + dump_json(entry);
    offset += tensor.bytes;
  }
  text += '}';
  text.resize((text.size() + alignment - 1) / alignment * alignment, ' ');
  const uint64_t length = text.size() - kLengthBytes;
  std::memcpy(text.data(), &length, kLengthBytes);
  return text;
}

std::vector<std::string> read_shard_index(const ByteSource& index) {
  const std::string text = read_all(index);
  const std::string_view json = without_bom(text);
  std::set<std::string, std::less<>> files;
  try {
    simdjson::dom::parser parser;
    const simdjson::dom::object weight_map = parser.parse(json.data(), json.size())["weight_map"];
    for (const auto entry : weight_map) {
      const std::string_view file = entry.value;
      if (!files.contains(file)) files.emplace(file);
    }
  } catch (const simdjson::simdjson_error& error) {
    throw Error(index.name(), fmt::format("the shard index is malformed ({})", fault_of(error)), kDownloadAgain);
  }
  for (const std::string& file : files) {
    if (file.starts_with('/') || file.contains("..") || file.contains("://")) {
      throw Error(index.name(), "the shard name " + file + " points outside the folder",
                  "Do not trust this checkpoint");
    }
  }
  return {files.begin(), files.end()};
}

}  // namespace lfm
