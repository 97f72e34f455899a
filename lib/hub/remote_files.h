// Files behind URLs, as byte sources.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "formats/byte_source.h"
#include "lib/hub/download.h"

namespace lfm {

/// A prefix is asked for in one request, but arrives, and is kept, only as far as it is read. So a reader that cannot
/// know its header's length may ask for too much. Every other read is one request for exactly its bytes.
class RemoteFile final : public ByteSource {
 public:
  RemoteFile(std::shared_ptr<HttpClient> client, Url url, std::string name, bool on_hub)
      : resource_(std::move(client), std::move(url), std::move(name), on_hub) {}

  const std::string& name() const override { return resource_.name(); }
  uint64_t size() const override;
  std::string version() const override { return resource_.version(); }
  void read(uint64_t offset, MutableBytes out) const override;
  Bytes mapped(uint64_t offset, uint64_t size) const override;

  /// Serves every later read from `content`, which is the whole file. Only the first call counts.
  void hold(std::string content) const;
  bool is_held() const { return is_held_; }

  /// Requests the first `bytes`, unless that has been done. Throws what the first request threw, every time.
  void start(uint64_t bytes) const;
  bool is_web_page() const;

 private:
  mutable Resource resource_;
  mutable std::mutex mutex_;
  mutable std::optional<uint64_t> size_;
  mutable std::exception_ptr failure_;
  mutable std::optional<Download> download_;  ///< Of [prefix_.size(), prefix_end_).
  mutable std::string prefix_, whole_;
  mutable std::atomic<bool> is_held_ = false;
  mutable uint64_t prefix_end_ = 0;
  mutable bool range_ignored_ = false, web_page_ = false;
};

/// The part that all sets of remote files share: each file is opened once, and prefixes are requested together.
class RemoteFiles : public FileSet {
 public:
  SourcePtr open(const std::string& path) const final;
  void prefetch(std::span<const Prefix> prefixes) const final;

 protected:
  virtual SourcePtr create(const std::string& path) const = 0;

 private:
  mutable std::mutex mutex_;
  mutable std::map<std::string, SourcePtr> opened_;
};

/// The folder of `url`, which cannot be listed. It holds `file`, and whichever of a checkpoint's usual files answer.
std::shared_ptr<const FileSet> open_web_folder(std::shared_ptr<HttpClient> client, Url url, std::string file);

}  // namespace lfm
