#include "lib/convert/approval.h"

#include <map>

#include "formats/memory_files.h"

namespace lfm {
namespace {

Location location_of(size_t index, std::span<const Artifact> artifacts, const std::deque<Sink>& sinks) {
  const Artifact& artifact = artifacts[index];
  const bool is_folder = artifact.container == Container::Safetensors;
  std::map<std::string, SourcePtr> files;
  if (is_folder) {
    files["model.safetensors"] = sinks[index].file().contents();
    for (const auto& [name, content] : artifact.assets) files[name] = memory_source(artifact.path / name, content);
  } else {
    for (size_t i = 0; i < artifacts.size(); ++i) files[artifacts[i].path.filename()] = sinks[i].file().contents();
  }
  return {.files = std::make_shared<MemoryFiles>(artifact.path, std::move(files)),
          .file = is_folder ? "" : artifact.path.filename(),
          .name = artifact.path.filename()};
}

}  // namespace

std::vector<Verification> verify_outputs(std::span<const Artifact> artifacts, std::deque<Sink>& sinks,
                                         Verifier& verifier) {
  std::vector<Verification> results;
  for (size_t i = 0; i < artifacts.size(); ++i) {
    if (artifacts[i].is_companion) continue;
    const Location location = location_of(i, artifacts, sinks);
    results.push_back(verifier.verify(location));
    if (artifacts[i].container != Container::Bundle || !results.back().passed()) continue;
    Findings findings;
    sinks[i].add_asset(kRecordAsset, verifier.record_for(describe_model(open_checkpoint(location, findings))));
  }
  return results;
}

}  // namespace lfm
