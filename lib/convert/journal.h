// The note from which an interrupted conversion carries on.
#pragma once

#include <deque>
#include <filesystem>
#include <optional>

#include "lib/convert/sink.h"

namespace lfm {

class Journal {
 public:
  struct State {
    int64_t chunks = 0;
    std::vector<std::vector<WrittenFrame>> frames;  ///< For each artifact.
  };

  /// `source_identity` changes whenever the source's weights do.
  Journal(std::span<const Artifact> artifacts, const std::string& source_identity);

  /// What an earlier run of this very job left, if its partial files are still there.
  std::optional<State> load() const;
  /// Syncs the sinks first, so that the note never claims more than the disk holds.
  void save(int64_t chunks, const std::deque<Sink>& sinks) const;
  void remove() const;

 private:
  std::span<const Artifact> artifacts_;
  std::filesystem::path path_;
  uint64_t job_;
};

}  // namespace lfm
