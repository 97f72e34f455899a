#include "formats/zip.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4", kDirectoryEntry = "PK\1\2", kEnd = "PK\5\6", kEnd64 = "PK\6\6",
                           kEnd64Locator = "PK\6\7";
constexpr uint64_t kLocalHeaderBytes = 30, kDirectoryEntryBytes = 46, kEndBytes = 22, kEnd64Bytes = 56,
                   kLocatorBytes = 20, kLongestComment = 0xFFFF;

[[noreturn]] void damaged(const ByteSource& archive) {
  throw Error(archive.name(), "the ZIP archive is truncated or damaged", "Download it again");
}

/// Bytes of the archive's own bookkeeping. Reading past them throws.
struct Record {
  const ByteSource& archive;
  std::string_view bytes;

  std::string_view text(size_t at, size_t count) const {
    if (at > bytes.size() || count > bytes.size() - at) damaged(archive);
    return bytes.substr(at, count);
  }
  Record part(size_t at, size_t count) const { return {archive, text(at, count)}; }

  uint64_t number(size_t at, size_t width) const {
    uint64_t value = 0;
    std::memcpy(&value, text(at, width).data(), width);
    return value;
  }

  void require(std::string_view signature) const {
    if (!bytes.starts_with(signature)) damaged(archive);
  }
};

bool is_inside(uint64_t offset, uint64_t size, uint64_t total) { return offset <= total && size <= total - offset; }

std::string read_range(const ByteSource& archive, uint64_t offset, uint64_t size) {
  if (!is_inside(offset, size, archive.size()) || size > limits::kZipDirectoryBytes) damaged(archive);
  std::string bytes(size, '\0');
  archive.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class Entry final : public ByteSource {
 public:
  Entry(SourcePtr archive, uint64_t header, uint64_t size)
      : archive_(std::move(archive)), header_(header), size_(size) {
    if (!is_inside(header, size, archive_->size())) damaged(*archive_);
  }

  const std::string& name() const override { return archive_->name(); }
  uint64_t size() const override { return size_; }
  std::string version() const override { return archive_->version(); }

  void read(uint64_t offset, MutableBytes out) const override {
    if (!is_inside(offset, out.size(), size_)) damaged(*archive_);
    archive_->read(start() + offset, out);
  }
  Bytes mapped(uint64_t offset, uint64_t size) const override { return archive_->mapped(start() + offset, size); }

 private:
  /// Threads that race here find the same value.
  uint64_t start() const {
    if (start_ == 0) {
      const std::string bytes = read_range(*archive_, header_, kLocalHeaderBytes);
      const Record header{*archive_, bytes};
      header.require(kLocalHeader);
      const uint64_t start = header_ + kLocalHeaderBytes + header.number(26, 2) + header.number(28, 2);
      if (!is_inside(start, size_, archive_->size())) damaged(*archive_);
      start_ = start;
    }
    return start_;
  }

  SourcePtr archive_;
  uint64_t header_, size_;
  mutable std::atomic<uint64_t> start_ = 0;
};

std::string read_directory(const ByteSource& archive) {
  const uint64_t tail_start =
      archive.size() - std::min(archive.size(), kEnd64Bytes + kLocatorBytes + kEndBytes + kLongestComment);
  const std::string bytes = read_range(archive, tail_start, archive.size() - tail_start);
  const Record tail{archive, bytes};
  const size_t at = bytes.rfind(kEnd, bytes.size() - kEndBytes);
  const Record end = tail.part(at, kEndBytes);
  uint64_t size = end.number(12, 4), offset = end.number(16, 4);
  if (at >= kLocatorBytes && tail.text(at - kLocatorBytes, 4) == kEnd64Locator) {
    const Record end64 = tail.part(tail.number(at - kLocatorBytes + 8, 8) - tail_start, kEnd64Bytes);
    end64.require(kEnd64);
    size = end64.number(40, 8);
    offset = end64.number(48, 8);
  }
  return offset >= tail_start ? std::string(tail.text(offset - tail_start, size)) : read_range(archive, offset, size);
}

/// A field of all ones has its value in the ZIP64 part of the entry's `extra` data, in the order of `fields`.
void widen(const Record& extra, std::initializer_list<uint64_t*> fields) {
  for (size_t at = 0; at + 4 <= extra.bytes.size(); at += 4 + extra.number(at + 2, 2)) {
    if (extra.number(at, 2) != 1) continue;
    const Record wide = extra.part(at + 4, extra.number(at + 2, 2));
    size_t used = 0;
    for (uint64_t* field : fields) {
      if (*field == UINT32_MAX) *field = wide.number(8 * used++, 8);
    }
    return;
  }
}

}  // namespace

std::map<std::string, SourcePtr, std::less<>> read_zip(const SourcePtr& archive) {
  const std::string directory = read_directory(*archive);
  std::map<std::string, SourcePtr, std::less<>> entries;
  for (Record rest{*archive, directory}; !rest.bytes.empty();) {
    rest.require(kDirectoryEntry);
    const std::string name(rest.text(kDirectoryEntryBytes, rest.number(28, 2)));
    const Record extra = rest.part(kDirectoryEntryBytes + name.size(), rest.number(30, 2));
    uint64_t stored = rest.number(20, 4), size = rest.number(24, 4), header = rest.number(42, 4);
    widen(extra, {&size, &stored, &header});
    if (rest.number(10, 2) != 0 || stored != size) {
      throw Error(archive->name(), "the entry " + name + " is compressed or encrypted, which torch.save never does",
                  "Unpack the archive if it holds a model's folder; otherwise load it with PyTorch and save it again");
    }
    if (!entries.emplace(name, std::make_shared<Entry>(archive, header, size)).second ||
        entries.size() > limits::kTensors)
      damaged(*archive);
    rest.bytes.remove_prefix(
        rest.text(0, kDirectoryEntryBytes + name.size() + extra.bytes.size() + rest.number(32, 2)).size());
  }
  return entries;
}

}  // namespace lfm
