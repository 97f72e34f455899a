#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "formats/byte_source.h"
#include "formats/error.h"

namespace lfm {

/// Files that have no names on a disk.
class MemoryFiles final : public FileSet {
 public:
  MemoryFiles(std::string name, std::map<std::string, SourcePtr> files)
      : name_(std::move(name)), files_(std::move(files)) {
    for (const auto& [path, file] : files_) list_.push_back({path, file->size()});
  }

  const std::string& name() const override { return name_; }
  const std::vector<FileEntry>& list() const override { return list_; }
  SourcePtr open(const std::string& path) const override {
    const auto found = files_.find(path);
    if (found == files_.end()) throw Error(name_ + "/" + path, "there is no such file", "Check its name");
    return found->second;
  }

 private:
  std::string name_;
  std::map<std::string, SourcePtr> files_;
  std::vector<FileEntry> list_;
};

}  // namespace lfm
