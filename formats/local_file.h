// Files and folders on this machine.
#pragma once

#include <filesystem>
#include <utility>

#include "formats/byte_source.h"

namespace lfm {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int value = -1) : value_(value) {}
  Descriptor(Descriptor&& other) noexcept : value_(std::exchange(other.value_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }
  ~Descriptor();

  int get() const { return value_; }
  explicit operator bool() const { return value_ >= 0; }

 private:
  int value_;
};

/// `read` uses `pread`, so that streaming a file adds nothing to resident memory. `mapped` maps it on first use.
/// Messages use `name` if it is given.
SourcePtr open_local_file(const std::filesystem::path& path, const std::string& name = {});

/// The files directly inside `folder`, links followed.
std::shared_ptr<const FileSet> open_local_folder(const std::filesystem::path& folder);

}  // namespace lfm
