#include "lib/convert/artifact.h"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "formats/ascii.h"
#include "formats/gguf.h"
#include "lib/convert/assets.h"
#include "lib/model/projector.h"

namespace lfm {
namespace {

std::vector<Tensor> outputs_of(const Artifact& artifact) {
  std::vector<Tensor> outputs;
  outputs.reserve(artifact.tensors.size());
  for (const PlannedTensor& tensor : artifact.tensors) outputs.push_back(tensor.output());
  return outputs;
}

/// The index of each part's first tensor when parts are filled up to `capacity`, and cut short to reach `at_least`.
/// A tensor that is larger than `capacity` stands alone.
std::vector<size_t> fill_parts(const std::vector<uint64_t>& sizes, uint64_t capacity, size_t at_least = 0) {
  std::vector<size_t> starts;
  uint64_t filled = 0;
  for (size_t i = 0; i < sizes.size(); filled += sizes[i++]) {
    if (i > 0 && filled + sizes[i] <= capacity && starts.size() + sizes.size() - i > at_least) continue;
    starts.push_back(i);
    filled = 0;
  }
  return starts;
}

/// The cuts depend on the number of parts alone, so that `--part K/N` gives the files that `--split-size` gives.
std::vector<size_t> cut_parts(const Artifact& whole, const Packaging& packaging) {
  constexpr uint64_t kDescriptionBytes = 320;  // Covers a tensor's description and padding, and a part's own keys.
  std::vector<uint64_t> sizes;
  sizes.reserve(whole.tensors.size());
  for (const PlannedTensor& tensor : whole.tensors) sizes.push_back(tensor.output().bytes + kDescriptionBytes);
  sizes.front() += whole.header.size();
  const size_t count = packaging.split_size ? fill_parts(sizes, *packaging.split_size).size() : packaging.part->count;
  if (packaging.part && (count != static_cast<size_t>(packaging.part->count) || count > sizes.size())) {
    throw Error(
        "--part",
        fmt::format("the model comes to {} parts, not {}", std::min(count, sizes.size()), packaging.part->count),
        "Give that number, or leave out --split-size");
  }
  uint64_t low = 0, high = std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  while (low < high) {
    const uint64_t middle = std::midpoint(low, high);
    if (fill_parts(sizes, middle).size() <= count) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return fill_parts(sizes, high, count);
}

void lay_out_gguf(Artifact& artifact, const GgufMetadata& metadata) {
  GgufLayout layout = lay_out_gguf(metadata, outputs_of(artifact));
  artifact.header = std::move(layout.header);
  artifact.offsets = std::move(layout.offsets);
  artifact.weight_file_bytes = layout.file_bytes;
}

std::vector<Artifact> split_gguf(const Artifact& whole, const GgufMetadata& metadata, const Packaging& packaging) {
  std::vector<size_t> starts = cut_parts(whole, packaging);
  const int count = static_cast<int>(starts.size());
  if (count == 1) return {whole};
  starts.push_back(whole.tensors.size());
  std::vector<Artifact> parts;
  for (int i = 0; i < count; ++i) {
    if (packaging.part && packaging.part->index != i + 1) continue;
    const std::string path = SplitName{std::filesystem::path(whole.path).replace_extension(), i + 1, count}.path();
    Artifact& part = parts.emplace_back(Artifact{path, whole.container, whole.type});
    part.tensors.assign(whole.tensors.begin() + starts[i], whole.tensors.begin() + starts[i + 1]);
    GgufMetadata keys = i == 0 ? metadata : GgufMetadata(metadata.where());
    keys.set("split.no", static_cast<uint16_t>(i));
    keys.set("split.count", static_cast<uint16_t>(count));
    keys.set("split.tensors.count", static_cast<int32_t>(whole.tensors.size()));
    lay_out_gguf(part, keys);
  }
  return parts;
}

Artifact lay_out_projector(const Checkpoint& source, const Plan& plan, const std::filesystem::path& model) {
  const Type type = std::ranges::max(plan.projector, {}, [](const PlannedTensor& tensor) {
                      return std::pair(tensor.source.layer != kNoLayer, tensor.source.tensor.elements());
                    }).wanted;
  Artifact artifact{.path = projector_path(model),
                    .container = Container::Gguf,
                    .type = lowercase(name_of(type)),
                    .tensors = plan.projector};
  lay_out_gguf(artifact, projector_metadata_for(source, plan, type));
  return artifact;
}

void lay_out_safetensors(Artifact& artifact) {
  // The format allows no padding, so tensors whose sizes would misalign the others go last.
  std::ranges::stable_sort(artifact.tensors, std::greater(),
                           [](const PlannedTensor& tensor) { return std::countr_zero(tensor.output().bytes | 64); });
  uint64_t asset_bytes = 0;
  if (artifact.container == Container::Bundle) {
    std::vector<BundleEntry> entries = bundle_entries(artifact);
    for (const auto& [name, content] : artifact.assets)
      asset_bytes += entries.emplace_back(asset_entry(name, content)).stored_bytes;
    artifact.header.assign(bundle_header_room(artifact.bundle, std::move(entries)), ' ');
  } else {
    artifact.header = safetensors_header(outputs_of(artifact), {{"format", "pt"}}, 64);
  }
  uint64_t end = artifact.header.size();
  for (const PlannedTensor& tensor : artifact.tensors)
    artifact.offsets.push_back(std::exchange(end, end + tensor.output().bytes));
  artifact.weight_file_bytes = end + asset_bytes;
}

}  // namespace

uint64_t Artifact::tensor_bytes() const { return bytes_of(tensors); }

uint64_t Artifact::bytes() const {
  uint64_t total = weight_file_bytes;
  for (const auto& [name, content] : assets) total += container == Container::Safetensors ? content.size() : 0;
  return total;
}

Container container_of(const std::filesystem::path& path) {
  const auto ends_in = [&](const char* ending) { return strcasecmp(path.extension().c_str(), ending) == 0; };
  if (ends_in(".safetensors"))
    throw Error(path, "safetensors are written as a folder, with their config", "Give a name without that ending");
  return ends_in(".gguf") ? Container::Gguf : ends_in(".lfm") ? Container::Bundle : Container::Safetensors;
}

int64_t chunk_rows(const Tensor& tensor) {
  // A power of two keeps chunks from cutting through the heads of a permuted matrix.
  constexpr int64_t kChunkValues = 1 << 20;
  return static_cast<int64_t>(
      std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(kChunkValues / tensor.row_length(), 1))));
}

std::vector<BundleEntry> bundle_entries(const Artifact& artifact) {
  std::vector<BundleEntry> entries;
  for (const Tensor& tensor : outputs_of(artifact)) {
    entries.push_back({tensor, tensor.bytes, 0, artifact.compress ? chunk_rows(tensor) * tensor.row_bytes() : 0});
  }
  return entries;
}

BundleEntry asset_entry(const std::string& name, const std::string& content) {
  return {{std::string(kAssetPrefix) + name, Type::U8, {std::ssize(content)}, nullptr, 0, content.size()},
          content.size()};
}

std::vector<Artifact> lay_out(const Checkpoint& source, const Plan& plan, const std::filesystem::path& path,
                              const Packaging& packaging) {
  const bool splits = packaging.split_size || packaging.part;
  if (splits && plan.container != Container::Gguf)
    throw Error(path, "only a GGUF can be split", "End the name in .gguf");
  if (packaging.compress && plan.container != Container::Bundle)
    throw Error(path, "only a bundle can be compressed", "End the name in .lfm");
  Artifact artifact{.path = path,
                    .container = plan.container,
                    .type = plan.recipe.name,
                    .tensors = plan.tensors,
                    .compress = packaging.compress};
  if (plan.container == Container::Gguf) {
    const GgufMetadata metadata = metadata_for(source, plan);
    lay_out_gguf(artifact, metadata);
    std::vector<Artifact> files = splits ? split_gguf(artifact, metadata, packaging) : std::vector{artifact};
    if (!plan.projector.empty() && (!packaging.part || packaging.part->index == 1))
      files.push_back(lay_out_projector(source, plan, path));
    for (Artifact& file : std::span(files).subspan(1)) file.is_companion = true;
    return files;
  }
  artifact.assets = assets_for(source, plan);
  artifact.bundle =
      source.bundle ? source.bundle->info : BundleInfo{source.location.name, source.location.files->revision()};
  if (!source.adapter.empty()) artifact.bundle.adapters += source.adapter + "\n";
  artifact.bundle.recipe_name = plan.recipe.name;
  artifact.bundle.recipe = plan.recipe.text;
  lay_out_safetensors(artifact);
  return {artifact};
}

}  // namespace lfm
