#include "formats/byte_source.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

class MemorySource final : public ByteSource {
 public:
  MemorySource(std::string name, std::string content) : name_(std::move(name)), content_(std::move(content)) {}

  const std::string& name() const override { return name_; }
  uint64_t size() const override { return content_.size(); }
  Bytes mapped(uint64_t offset, uint64_t size) const override {
    return std::as_bytes(std::span(content_)).subspan(offset, size);
  }

  void read(uint64_t offset, MutableBytes out) const override {
    if (offset > size() || out.size() > size() - offset)
      throw Error(name_, "the data is truncated", "Get a whole copy");
    std::ranges::copy(mapped(offset, out.size()), out.begin());
  }

 private:
  std::string name_, content_;
};

}  // namespace

SourcePtr memory_source(std::string name, std::string content) {
  return std::make_shared<MemorySource>(std::move(name), std::move(content));
}

std::string read_all(const ByteSource& source) {
  if (source.size() > limits::kTextFileBytes) {
    throw Error(source.name(), fmt::format("{} bytes are too many for a text file", source.size()),
                "Check that this is the right file");
  }
  std::string content(source.size(), '\0');
  source.read(0, std::as_writable_bytes(std::span(content)));
  reject_lfs_pointer(source, content);
  return content;
}

void reject_lfs_pointer(const ByteSource& source, std::string_view head) {
  if (head.starts_with("version https://git-lfs")) {
    throw Error(source.name(), "this is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its folder");
  }
}

bool FileSet::contains(std::string_view path) const {
  return std::ranges::binary_search(list(), path, {},
                                    [](const FileEntry& file) -> std::string_view { return file.path; });
}

}  // namespace lfm
