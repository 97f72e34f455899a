#include "formats/local_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "formats/error.h"

namespace lfm {
namespace {

class LocalFile final : public ByteSource {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  LocalFile(const std::filesystem::path& path, std::string name)
      : name_(std::move(name)), file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (!file_ || fstat(file_.get(), &status) != 0) throw system_error(name_, "cannot open the file");
    if (!S_ISREG(status.st_mode)) throw Error(name_, "this is not a regular file", "Check the path");
    size_ = status.st_size;
    version_ = std::to_string(status.st_ctim.tv_sec) + "." + std::to_string(status.st_ctim.tv_nsec);
  }

  ~LocalFile() override {
    if (mapping_ != nullptr) munmap(mapping_, size_);
  }

  const std::string& name() const override { return name_; }
  uint64_t size() const override { return size_; }
  std::string version() const override { return version_; }

  void read(uint64_t offset, MutableBytes out) const override {
    while (!out.empty()) {
      const ssize_t count = pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw system_error(name_, "cannot read the file");
      if (count == 0)
        throw Error(name_, "the file was truncated while in use", "Wait until it is whole, then try again");
      offset += count;
      out = out.subspan(count);
    }
  }

  Bytes mapped(uint64_t offset, uint64_t size) const override {
    if (size_ == 0) return {};
    const std::lock_guard lock(mutex_);
    if (mapping_ == nullptr) {
      void* address = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.get(), 0);
      if (address == MAP_FAILED) throw system_error(name_, "cannot map the file");
      madvise(address, size_, MADV_HUGEPAGE);  // Where the file system can, this spares decoding its TLB misses.
      mapping_ = address;
    }
    return {static_cast<const std::byte*>(mapping_) + offset, size};
  }

 private:
  std::string name_, version_;
  Descriptor file_;
  uint64_t size_ = 0;
  mutable std::mutex mutex_;
  mutable void* mapping_ = nullptr;
};

class LocalFolder final : public FileSet {
 public:
  explicit LocalFolder(const std::filesystem::path& folder) : name_(folder) {
    add_files(folder.empty() ? "." : folder, "");
    std::ranges::sort(files_, {}, &FileEntry::path);
  }

  const std::string& name() const override { return name_; }
  const std::vector<FileEntry>& list() const override { return files_; }
  SourcePtr open(const std::string& path) const override {
    return open_local_file(std::filesystem::path(name_) / path);
  }

 private:
  /// Other subfolders hold other models, or anything at all.
  static bool is_part_of_model(const std::string& folder) {
    return folder == "additional_chat_templates" || folder.ends_with("_Dense") || folder.ends_with("_Pooling") ||
           folder == "tokenizer" || folder == "tokenizer.json" || folder == "pytorch_model.bin";
  }

  void add_files(const std::filesystem::path& folder, const std::string& prefix) {
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      // A dangling link stays in the list: opening it then says what is wrong, where leaving it out would hide it.
      std::error_code unreadable;
      const std::string path = prefix + entry.path().filename().string();
      if (!entry.is_directory(unreadable)) {
        const uint64_t size = entry.file_size(unreadable);
        files_.push_back({path, unreadable ? std::nullopt : std::optional(size)});
      } else if (prefix.empty() && is_part_of_model(path)) {
        add_files(entry.path(), path + "/");
      }
    }
    if (error) throw system_error(folder, "cannot list the folder", error.value());
  }

  std::string name_;
  std::vector<FileEntry> files_;
};

}  // namespace

Descriptor::~Descriptor() {
  if (value_ >= 0) close(value_);
}

SourcePtr open_local_file(const std::filesystem::path& path, const std::string& name) {
  return std::make_shared<LocalFile>(path, name.empty() ? path.string() : name);
}

std::shared_ptr<const FileSet> open_local_folder(const std::filesystem::path& folder) {
  return std::make_shared<LocalFolder>(folder);
}

}  // namespace lfm
