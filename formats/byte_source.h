// Random access to the bytes of a file, wherever it is, and to the files of a folder or repository.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lfm {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

/// Every method may be called from several threads at once.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  /// How messages name the file. Never holds a secret.
  virtual const std::string& name() const = 0;
  virtual uint64_t size() const = 0;

  /// Changes whenever the content does. Empty where that cannot be told.
  virtual std::string version() const { return {}; }

  /// Fills `out` or throws.
  virtual void read(uint64_t offset, MutableBytes out) const = 0;

  /// A range inside the source, valid for as long as the source lives. Empty unless it is plain local bytes.
  virtual Bytes mapped(uint64_t /*offset*/, uint64_t /*size*/) const { return {}; }
};

using SourcePtr = std::shared_ptr<const ByteSource>;

SourcePtr memory_source(std::string name, std::string content);

/// The content of a file of text or settings. Refuses one that is too large for that, or a Git LFS pointer.
std::string read_all(const ByteSource& source);

/// Throws if `source`, which starts with `head`, is the stub that Git leaves in place of a large file.
void reject_lfs_pointer(const ByteSource& source, std::string_view head);

struct FileEntry {
  std::string path;              ///< Relative, with forward slashes.
  std::optional<uint64_t> size;  ///< Some Hub mirrors do not list it.
};

/// A folder or a Hub repository.
class FileSet {
 public:
  struct Prefix {
    std::string path;
    uint64_t bytes;
  };

  virtual ~FileSet() = default;

  virtual const std::string& name() const = 0;

  /// The commit that the files are pinned to, or empty.
  virtual std::string revision() const { return {}; }

  /// Sorted by path.
  virtual const std::vector<FileEntry>& list() const = 0;
  /// False behind a plain URL, where `open` may find more than `list` shows.
  virtual bool lists_everything() const { return true; }
  virtual SourcePtr open(const std::string& path) const = 0;

  /// A hint that these first bytes are about to be read, so that a remote set can fetch them all in one round trip.
  virtual void prefetch(std::span<const Prefix> /*prefixes*/) const {}

  bool contains(std::string_view path) const;
};

}  // namespace lfm
