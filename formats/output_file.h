// Output that gets its name only when it is whole and on the disk.
#pragma once

#include <filesystem>

#include "formats/local_file.h"

namespace lfm {

/// The hidden name under which `path` is written, where it needs one.
std::filesystem::path partial_path(const std::filesystem::path& path);

class OutputFile {
 public:
  enum class Staging {
    Anonymous,  ///< Nothing is left, even after `kill -9`, on file systems with `O_TMPFILE`. Elsewhere as `Named`.
    Named,      ///< Under `partial_path`, which the next run reclaims.
    Resumed,    ///< The same, keeping what an earlier run wrote there.
  };

  explicit OutputFile(std::filesystem::path path, Staging staging = Staging::Anonymous);
  /// Discards the content, unless it was committed or is to be kept.
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// May be called from several threads at once.
  void write(uint64_t offset, Bytes bytes) const;
  void write(uint64_t offset, std::string_view text) const { write(offset, std::as_bytes(std::span(text))); }
  /// Sets the size. New bytes are zero.
  void resize(uint64_t size) const;
  void set_permissions(std::filesystem::perms permissions) const;
  /// Starts writing to the disk without waiting for it, so that `sync` has little left to do.
  void start_sync() const;
  void sync() const;

  /// The content so far, under the final name.
  SourcePtr contents() const;

  /// Whether an uncommitted partial file outlives this object.
  void keep_partial(bool keep) { keep_ = keep; }

  /// Throws if the name is taken, unless `replace` is set.
  void commit(bool replace);

 private:
  std::filesystem::path path_;
  Descriptor file_;
  bool named_ = false, keep_ = false;
};

/// A folder that is filled under `partial_path`, then renamed.
class OutputFolder {
 public:
  OutputFolder(std::filesystem::path path, bool resume);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const std::filesystem::path& staging() const { return staging_; }
  void keep_partial(bool keep) { keep_ = keep; }

  /// With `replace`, whatever has the name is deleted, once the new folder stands in its place.
  void commit(bool replace);

 private:
  std::filesystem::path path_, staging_;
  Descriptor lock_;
  bool keep_ = false;
};

/// Writes a small file whole, replacing any other.
void write_whole_file(const std::filesystem::path& path, std::string_view content);

}  // namespace lfm
