#include "lib/convert/journal.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <fstream>

namespace lfm {
namespace {

/// Tells a partial file from a later one of the same name. Zero if there is none.
uint64_t inode_of(const Artifact& artifact) {
  struct stat status{};
  return stat(Sink::partial_weights(artifact).c_str(), &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Journal::Journal(std::span<const Artifact> artifacts, const std::string& source_identity)
    : artifacts_(artifacts), path_(partial_path(artifacts.front().path) += ".journal") {
  std::string job = LFM_VERSION + source_identity;
  for (const Artifact& artifact : artifacts) {
    job += fmt::format("{} {} {}", artifact.path.filename().string(), artifact.compress, artifact.header);
    for (const PlannedTensor& tensor : artifact.tensors)
      job += fmt::format("{} {} {}", tensor.source.tensor.name, name_of(tensor.encoding.type), tensor.encoding.reach);
  }
  job_ = checksum_of(*memory_source("", job), 0, job.size());
}

std::optional<Journal::State> Journal::load() const {
  std::ifstream in(path_);
  uint64_t job = 0;
  State state;
  if (!(in >> job >> state.chunks) || job != job_ || state.chunks < 0) return std::nullopt;
  for (const Artifact& artifact : artifacts_) {
    uint64_t inode = 0, count = 0;
    if (!(in >> inode >> count) || inode != inode_of(artifact)) return std::nullopt;
    auto& frames = state.frames.emplace_back();
    for (WrittenFrame frame; frames.size() < count && in >> frame.first >> frame.second;) frames.push_back(frame);
  }
  return in ? std::optional(state) : std::nullopt;
}

void Journal::save(int64_t chunks, const std::deque<Sink>& sinks) const {
  std::string text = fmt::format("{} {}\n", job_, chunks);
  for (size_t i = 0; i < sinks.size(); ++i) {
    sinks[i].file().sync();
    text += fmt::format("{} {}\n", inode_of(artifacts_[i]), sinks[i].frames().size());
    for (const auto& [tensor, size] : sinks[i].frames()) text += fmt::format("{} {}\n", tensor, size);
  }
  write_whole_file(path_, text);
}

void Journal::remove() const {
  std::error_code absent;
  std::filesystem::remove(path_, absent);
}

}  // namespace lfm
