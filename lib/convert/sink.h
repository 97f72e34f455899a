// Writes one artifact.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "formats/output_file.h"
#include "lib/convert/artifact.h"

namespace lfm {

/// A compressed chunk that is in the file: the tensor that it belongs to, and its size.
using WrittenFrame = std::pair<size_t, uint32_t>;

class Sink {
 public:
  /// `frames` are those of the earlier run that `Staging::Resumed` carries on from.
  Sink(const Artifact& artifact, OutputFile::Staging staging, const std::vector<WrittenFrame>& frames = {});

  /// Where an unfinished run keeps the artifact's weights.
  static std::filesystem::path partial_weights(const Artifact& artifact);

  /// Takes encoded rows. `sequence` orders all chunks of the job. May be called from several threads at once.
  void write(int64_t sequence, size_t tensor, uint64_t offset, Bytes bytes);
  /// Called when no chunk before the last one written is outstanding.
  void flush();
  /// Adds the small files and the header. The content is then whole, but has no name yet.
  void finish();
  /// After `finish`, adds one more small file to a bundle.
  void add_asset(const std::string& name, const std::string& content);
  /// Gives the artifact its name, and returns its size.
  uint64_t commit(bool replace);

  const OutputFile& file() const { return *file_; }
  bool compresses() const { return artifact_.compress; }
  const std::vector<WrittenFrame>& frames() const { return frames_; }
  void keep_partial(bool keep);

 private:
  /// Records a frame at the end of the file, and after a tensor's last one writes their sizes.
  void note_frame(WrittenFrame frame);
  void append_asset(const std::string& name, const std::string& content);
  void write_bundle_header();

  const Artifact& artifact_;
  std::optional<OutputFolder> folder_;
  std::optional<OutputFile> file_;
  std::vector<BundleEntry> entries_;
  uint64_t end_;  ///< Of what is stored so far.

  std::mutex mutex_;
  std::map<int64_t, std::pair<size_t, std::vector<std::byte>>> waiting_;
  std::vector<WrittenFrame> frames_;
  std::vector<uint32_t> open_sizes_;
};

}  // namespace lfm
