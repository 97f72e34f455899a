#include "lib/model/checkpoint.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>

#include "formats/ascii.h"
#include "formats/gguf.h"
#include "formats/limits.h"
#include "formats/pytorch.h"
#include "formats/safetensors.h"
#include "lib/model/nanochat.h"

namespace lfm {
namespace {

/// The names under which transformers saves weights, in its order of preference.
struct WeightNames {
  std::string stem, extension;

  std::string single() const { return stem + extension; }
  std::string index() const { return single() + ".index.json"; }
};
const WeightNames kSafetensorsNames{"model", ".safetensors"}, kPyTorchNames{"pytorch_model", ".bin"};

constexpr uint64_t kSafetensorsPrefix = 256 << 10;
constexpr uint64_t kSmallFile = 16 << 20;

/// The folder part of `path`, with its slash.
std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

std::vector<FileEntry> gguf_models(std::span<const FileEntry> files) {
  std::map<std::string, std::optional<uint64_t>> sizes;
  for (const FileEntry& file : files) {
    if (!file.path.ends_with(".gguf")) continue;
    const std::optional<SplitName> split = SplitName::parse(file.path);
    auto& size =
        sizes.try_emplace(split ? SplitName{split->prefix, 1, split->count}.path() : file.path, 0).first->second;
    size = size && file.size ? std::optional(*size + *file.size) : std::nullopt;
  }
  std::vector<FileEntry> models;
  models.reserve(sizes.size());
  for (const auto& [path, size] : sizes) models.push_back({path, size});
  return models;
}

/// The list of files, with the sizes of GGUF files that it lacks learned from a request for one byte of each.
std::vector<FileEntry> with_gguf_sizes(const FileSet& files) {
  std::vector<FileEntry> list = files.list();
  const auto lacks_size = [](const FileEntry& file) { return !file.size && file.path.ends_with(".gguf"); };
  std::vector<FileSet::Prefix> probes;
  for (const FileEntry& file : list) {
    if (lacks_size(file)) probes.push_back({file.path, 1});
  }
  files.prefetch(probes);
  for (FileEntry& file : list) {
    if (lacks_size(file)) Findings().attempt("unsized", [&] { file.size = files.open(file.path)->size(); });
  }
  return list;
}

/// True if the name, without its part numbers, ends in the whole word `selector`: "Q4_K" does not pick "Q4_K_M".
bool is_selected(const std::string& path, const std::string& selector) {
  const std::optional<SplitName> split = SplitName::parse(path);
  const std::string stem = "-" + lowercase(split ? split->prefix : path.substr(0, path.rfind('.')));
  const std::string word = lowercase(selector);
  return stem.size() > word.size() && stem.ends_with(word) &&
         std::isalnum(static_cast<unsigned char>(stem[stem.size() - word.size() - 1])) == 0;
}

std::string pick_gguf(const Location& location) {
  const std::vector<FileEntry> models = gguf_models(location.files->list());
  if (models.empty() && location.files->contains("adapter_config.json"))
    throw Error(location.files->name(), "this is an adapter, not a model",
                "Give its base, and name this with `convert --lora`");
  if (models.empty()) {
    throw Error(location.files->name(),
                location.selector.empty() ? "there is no model.safetensors, pytorch_model.bin, shard index or GGUF file"
                                          : "there is no GGUF file to pick from",
                "Give a model that was saved in one of these forms, or name its file");
  }
  std::vector<FileEntry> matches;
  std::ranges::copy_if(models, std::back_inserter(matches), [&](const FileEntry& model) {
    return lowercase(model.path).find("mmproj") == std::string::npos &&
           (location.selector.empty() || is_selected(model.path, location.selector));
  });
  if (matches.size() == 1) return matches.front().path;
  if (matches.empty() && !location.selector.empty()) {
    throw Error(location.files->name(), "no GGUF file is named " + location.selector,
                "Run `lfmtool inspect` without it to list the files");
  }
  std::vector<FileEntry> choices = gguf_models(with_gguf_sizes(*location.files));
  std::erase_if(choices, [&](const FileEntry& model) {
    return !matches.empty() && !std::ranges::contains(matches, model.path, &FileEntry::path);
  });
  throw SeveralModels(location.files->name(), std::move(choices));
}

void append(Checkpoint& checkpoint, SourcePtr file, std::vector<Tensor> tensors) {
  checkpoint.weight_files.push_back(std::move(file));
  std::ranges::move(tensors, std::back_inserter(checkpoint.tensors));
}

/// Opens each of `paths` and hands it to `read`. Failures become findings.
void read_parts(const FileSet& files, const std::vector<std::string>& paths, Findings& findings,
                const std::function<void(size_t part, const SourcePtr&)>& read) {
  for (size_t i = 0; i < paths.size(); ++i) {
    const bool listable = files.lists_everything() && !files.list().empty() && !paths[i].contains('/');
    if (listable && !files.contains(paths[i])) {
      findings.add("missing-shard", Severity::Error, files.name(), "the shard " + paths[i] + " is missing",
                   "Download it again");
    } else {
      findings.attempt("damaged-file", [&] { read(i, files.open(paths[i])); });
    }
  }
}

void prefetch(const FileSet& files, const std::vector<std::string>& paths, std::vector<FileSet::Prefix> prefixes = {}) {
  for (const std::string& path : paths) prefixes.push_back({path, kSafetensorsPrefix});
  files.prefetch(prefixes);
}

void open_gguf(Checkpoint& checkpoint, const std::string& path, Findings& findings) {
  const FileSet& files = *checkpoint.location.files;
  std::vector<std::string> paths = {path};
  if (const std::optional<SplitName> split = SplitName::parse(path); split && split->count > 1) {
    paths.clear();
    for (int part = 1; part <= split->count; ++part)
      paths.push_back(SplitName{split->prefix, part, split->count}.path());
  }
  checkpoint.container = Container::Gguf;
  checkpoint.asset = [](const std::string&) { return std::nullopt; };
  prefetch(files, {paths.begin() + 1, paths.end()}, {{paths.front(), kUsualGgufHeaderBytes}});
  read_parts(files, paths, findings, [&](size_t part, const SourcePtr& source) {
    GgufFile file = read_gguf(source);
    const int64_t count = std::max<int64_t>(file.metadata.integer("split.count").value_or(1), 1);
    const int64_t index = file.metadata.integer("split.no").value_or(0);
    if (count != std::ssize(paths) || index != static_cast<int64_t>(part)) {
      throw Error(source->name(), fmt::format("this is part {} of {}, which its name does not say", index + 1, count),
                  "Give the parts back their names, such as model-00001-of-00003.gguf");
    }
    if (part == 0) {
      checkpoint.where = source->name();
      checkpoint.metadata = std::move(file.metadata);
    }
    append(checkpoint, source, std::move(file.tensors));
  });
  const int64_t found = std::ssize(checkpoint.tensors);
  if (!findings.first_error() && checkpoint.metadata.integer("split.tensors.count").value_or(found) != found) {
    findings.add("mixed-parts", Severity::Error, checkpoint.where, "the parts do not hold the tensors of one model",
                 "Download all parts again");
  }
}

/// As transformers chooses: the single file if there is one, otherwise what the index names.
std::vector<std::string> weight_paths(const FileSet& files, const WeightNames& names, Findings& findings) {
  std::vector<std::string> paths, present;
  for (const FileEntry& file : files.list()) {
    if (file.path.ends_with(names.extension) && folder_of(file.path).empty()) present.push_back(file.path);
  }
  const std::vector<FileSet::Prefix> config(files.contains("config.json") ? 1 : 0, {"config.json", kSmallFile});
  if (files.contains(names.single())) {
    paths = {names.single()};
    prefetch(files, paths, config);
    if (files.contains(names.index())) {
      findings.add("stale-index", Severity::Warning, files.name(),
                   fmt::format("{} is ignored, because {} exists", names.index(), names.single()),
                   "Delete whichever is left from an earlier save");
    }
  } else {
    // The shards' names are a safe guess, which saves the round trip of waiting for the index.
    std::vector<FileSet::Prefix> small = config;
    small.push_back({names.index(), kSmallFile});
    std::ranges::copy_if(present, std::back_inserter(paths),
                         [&](const auto& path) { return path.starts_with(names.stem); });
    prefetch(files, paths, small);
    paths = read_shard_index(*files.open(names.index()));
    prefetch(files, paths);  // Those that the guess missed.
  }
  for (const std::string& path : present) {
    if (std::ranges::binary_search(paths, path) || path == "training_args.bin") continue;
    findings.add("stray-weights", Severity::Note, files.name(), path + " is not part of the model and is ignored",
                 "Delete it if it is a leftover");
  }
  return paths;
}

void open_bundle(Checkpoint& checkpoint, Bundle read) {
  const auto bundle = checkpoint.bundle = std::make_shared<const Bundle>(std::move(read));
  checkpoint.container = Container::Bundle;
  checkpoint.where = bundle->file->name();
  checkpoint.weight_files = {bundle->file};
  for (const BundleEntry& entry : bundle->entries) {
    if (!entry.tensor.name.starts_with(kAssetPrefix)) checkpoint.tensors.push_back(entry.tensor);
  }
  checkpoint.asset = [bundle](const std::string& name) -> std::optional<std::string> {
    const std::string stored_name = std::string(kAssetPrefix) + name;
    for (const BundleEntry& entry : bundle->entries) {
      if (entry.tensor.name != stored_name) continue;
      if (entry.tensor.bytes > limits::kTextFileBytes)
        throw Error(bundle->file->name(), name + " is too large", "Convert the model again");
      require_checksum(*bundle, entry);
      std::string content(entry.tensor.bytes, '\0');
      entry.tensor.read_rows(0, std::as_writable_bytes(std::span(content)));
      return content;
    }
    return std::nullopt;
  };
}

std::vector<Tensor> read_weights(const SourcePtr& source) {
  return is_pytorch(*source) ? read_pytorch(source) : read_safetensors(source).tensors;
}

void open_weights(Checkpoint& checkpoint, const std::vector<std::string>& paths, Findings& findings) {
  const std::shared_ptr<const FileSet> files = checkpoint.location.files;
  const std::string folder = folder_of(checkpoint.location.file);
  checkpoint.asset = assets_in(files, folder);
  read_parts(*files, paths, findings, [&](size_t /*part*/, const SourcePtr& source) {
    if (paths.size() > 1 || is_pytorch(*source)) return append(checkpoint, source, read_weights(source));
    SafetensorsFile file = read_safetensors(source);
    if (is_bundle(file)) return open_bundle(checkpoint, read_bundle(source, file));
    append(checkpoint, source, std::move(file.tensors));
  });
  if (paths.size() == 1) add_nanochat_config(checkpoint, paths.front().substr(folder.size()));
}

/// sentence-transformers keeps each projection that follows the model in a folder such as "1_Dense".
void open_projections(Checkpoint& checkpoint, Findings& findings) {
  const FileSet& files = *checkpoint.location.files;
  for (const FileEntry& file : files.list()) {
    const std::string folder = folder_of(file.path), preferred = folder + kSafetensorsNames.single();
    if (!folder.ends_with("_Dense/") || std::ranges::count(folder, '/') > 1) continue;
    if (file.path != (files.contains(preferred) ? preferred : folder + kPyTorchNames.single())) continue;
    read_parts(files, {file.path}, findings, [&](size_t /*part*/, const SourcePtr& source) {
      std::vector<Tensor> tensors = read_weights(source);
      for (Tensor& tensor : tensors) tensor.name.insert(0, folder.substr(0, folder.size() - 1) + ".");
      append(checkpoint, source, std::move(tensors));
    });
  }
}

void open_folder(Checkpoint& checkpoint, Findings& findings) {
  const FileSet& files = *checkpoint.location.files;
  if (checkpoint.location.selector.empty()) {
    for (const WeightNames* names : {&kSafetensorsNames, &kPyTorchNames}) {
      if (!files.contains(names->single()) && !files.contains(names->index())) continue;
      open_weights(checkpoint, weight_paths(files, *names, findings), findings);
      return open_projections(checkpoint, findings);
    }
    if (const auto path = pick_nanochat_step(files, findings)) return open_weights(checkpoint, {*path}, findings);
  }
  open_gguf(checkpoint, pick_gguf(checkpoint.location), findings);
}

}  // namespace

Assets assets_in(std::shared_ptr<const FileSet> files, std::string folder) {
  return [files = std::move(files), folder = std::move(folder)](const std::string& name) -> std::optional<std::string> {
    for (const std::string& path : nanochat_places(name)) {
      if (files->contains(folder + path)) return read_all(*files->open(folder + path));
    }
    return std::nullopt;
  };
}

Json json_asset(const Checkpoint& checkpoint, const std::string& name) {
  return parse_json_object(checkpoint.asset(name).value_or("{}"), checkpoint.where + "/" + name);
}

SeveralModels::SeveralModels(const std::string& where, std::vector<FileEntry> found)
    : Error(where, fmt::format("there are {} GGUF models, such as {}", found.size(), found.front().path),
            "Name one file, or add its type as in owner/repo:Q4_K_M"),
      models(std::move(found)) {}

Checkpoint open_checkpoint(const Location& location, Findings& findings) {
  const FileSet& files = *location.files;
  Checkpoint checkpoint{.location = location, .where = files.name()};
  const std::string& file = location.file;
  if (file.empty()) {
    open_folder(checkpoint, findings);
  } else if (file.ends_with(".index.json")) {
    std::vector<std::string> paths = read_shard_index(*files.open(file));
    for (std::string& path : paths) path.insert(0, folder_of(file));
    prefetch(files, paths);
    open_weights(checkpoint, paths, findings);
  } else if (file.ends_with(".gguf") || (!file.ends_with(".safetensors") && is_gguf(*files.open(file)))) {
    open_gguf(checkpoint, file, findings);
  } else {
    prefetch(files, {file});
    open_weights(checkpoint, {file}, findings);
  }
  if (checkpoint.weight_files.size() > 1) {
    findings.attempt("duplicate-tensor", [&] { require_unique_names(checkpoint.tensors, checkpoint.where); });
  }
  return checkpoint;
}

Checkpoint open_checkpoint(const std::string& source) {
  Findings findings;
  Checkpoint checkpoint = open_checkpoint(locate(source), findings);
  findings.throw_first_error();
  return checkpoint;
}

}  // namespace lfm
