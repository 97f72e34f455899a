#include "lib/hub/remote_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "formats/limits.h"
#include "lib/hub/hub_name.h"

namespace lfm {
namespace {

constexpr uint64_t kDefaultPrefix = 256 << 10;
constexpr size_t kParallelRequests = 64;

class WebFolder final : public RemoteFiles {
 public:
  WebFolder(std::shared_ptr<HttpClient> client, Url url, std::string file)
      : client_(std::move(client)), url_(std::move(url)), file_(std::move(file)), name_(url_.sibling("").display()) {}

  const std::string& name() const override { return name_; }

  bool lists_everything() const override { return false; }

  const std::vector<FileEntry>& list() const override {
    const std::lock_guard lock(mutex_);
    if (!files_) files_ = probe();
    return *files_;
  }

 private:
  SourcePtr create(const std::string& path) const override {
    const Url url = path == file_ ? url_ : url_.sibling(path);
    return std::make_shared<RemoteFile>(client_, url, url.display(), false);
  }

  std::vector<FileEntry> probe() const {
    std::vector<FileEntry> files;
    std::vector<Prefix> guesses;
    if (file_.empty()) {
      guesses = {{"model.safetensors", kDefaultPrefix},
                 {"model.safetensors.index.json", kDefaultPrefix},
                 {"pytorch_model.bin", 1},
                 {"pytorch_model.bin.index.json", 1}};
    } else {
      files.push_back({file_, std::nullopt});
    }
    if (file_.empty() || file_.ends_with(".safetensors") || file_.ends_with(".json") || file_.ends_with(".bin") ||
        file_.ends_with(".pt") || file_.ends_with(".pth")) {
      for (const char* path : {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
                               "special_tokens_map.json", "chat_template.jinja"}) {
        if (path != file_) guesses.push_back({path, kDefaultPrefix});
      }
    }
    if (file_.starts_with("model_") && file_.ends_with(".pt")) {  // nanochat's.
      guesses.push_back({"meta_" + file_.substr(6, file_.size() - 9) + ".json", kDefaultPrefix});
      guesses.push_back({"tokenizer.pkl", 1});
    }
    prefetch(guesses);
    for (const Prefix& guess : guesses) {
      const auto file = std::static_pointer_cast<const RemoteFile>(open(guess.path));
      try {
        if (!file->is_web_page()) files.push_back({guess.path, file->size()});
      } catch (const Refusal&) {
        continue;  // Object stores say 403, not 404, of a file that is not there.
      }
    }
    std::ranges::sort(files, {}, &FileEntry::path);
    return files;
  }

  std::shared_ptr<HttpClient> client_;
  Url url_;
  std::string file_, name_;
  mutable std::mutex mutex_;
  mutable std::optional<std::vector<FileEntry>> files_;
};

}  // namespace

void RemoteFile::start(uint64_t bytes) const {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  try {
    if (size_) {
      if (std::min(bytes, *size_) <= prefix_end_ || range_ignored_) return;
      prefix_end_ = std::min(bytes, *size_);
      download_.emplace(resource_, prefix_.size(), prefix_end_);
      return;
    }
    download_.emplace(resource_, 0, bytes);
    range_ignored_ = download_->range_ignored();
    web_page_ = download_->is_web_page();
    size_ = resource_.size();
    if (!size_) {
      std::optional<std::string> content = download_->read_rest(limits::kUnrangedBytes);
      if (!content) {
        throw Outage(name(), "the server neither honours range requests nor tells the file's size",
                     "Download the file and pass its path");
      }
      prefix_ = std::move(*content);
      size_ = prefix_.size();
    }
    prefix_end_ = std::min(*size_, range_ignored_ ? limits::kUnrangedBytes : bytes);
  } catch (const Error&) {
    failure_ = std::current_exception();
    throw;
  }
}

uint64_t RemoteFile::size() const {
  {
    const std::lock_guard lock(mutex_);
    if (size_ && !failure_) return *size_;
  }
  start(kDefaultPrefix);
  return *size_;
}

bool RemoteFile::is_web_page() const {
  size();
  return web_page_;
}

void RemoteFile::read(uint64_t offset, MutableBytes out) const {
  if (const uint64_t total = size(); offset > total || out.size() > total - offset) {
    throw Error(name(), fmt::format("the file is truncated: it ends after {} bytes", total), "Get a whole copy");
  }
  if (is_held_) {
    std::ranges::copy(mapped(offset, out.size()), out.begin());
    return;
  }
  if (const std::lock_guard lock(mutex_); !out.empty()) {
    if (failure_) std::rethrow_exception(failure_);
    if (range_ignored_ && offset + out.size() > prefix_end_) {
      throw Outage(name(), "the server ignores range requests", "Download the file and pass its path");
    }
    if (offset < prefix_end_) {
      const size_t old = prefix_.size(), end = std::min(offset + out.size(), prefix_end_);
      try {
        if (end > old) {
          prefix_.resize(end);
          if (download_->read(std::as_writable_bytes(std::span(prefix_)).subspan(old)) != end - old) {
            throw Outage(name(), "the file changed on the server while it was being read", "Run the command again");
          }
        }
      } catch (const Error&) {
        failure_ = std::current_exception();
        throw;
      }
      if (prefix_.size() == prefix_end_) download_.reset();
      std::memcpy(out.data(), prefix_.data() + offset, end - offset);
      out = out.subspan(end - offset);
      offset = end;
    }
  }
  if (!out.empty()) Download(resource_, offset, offset + out.size()).read(out);
}

Bytes RemoteFile::mapped(uint64_t offset, uint64_t size) const {
  if (!is_held_ || offset > whole_.size() || size > whole_.size() - offset) return {};
  return std::as_bytes(std::span(whole_)).subspan(offset, size);
}

void RemoteFile::hold(std::string content) const {
  const std::lock_guard lock(mutex_);
  if (is_held_) return;
  whole_ = std::move(content);
  is_held_ = true;
}

SourcePtr RemoteFiles::open(const std::string& path) const {
  if (!is_inner_path(path)) {
    throw Error(name(), fmt::format("the file name \"{}\" leads outside the model", path), "Get a sound copy");
  }
  const std::lock_guard lock(mutex_);
  auto found = opened_.find(path);
  if (found == opened_.end()) found = opened_.emplace(path, create(path)).first;
  return found->second;
}

void RemoteFiles::prefetch(std::span<const Prefix> prefixes) const {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < prefixes.size(); i = next++) {
      try {
        const auto file = std::dynamic_pointer_cast<const RemoteFile>(open(prefixes[i].path));
        if (file) file->start(std::max<uint64_t>(prefixes[i].bytes, 1));
      } catch (const Error&) {
        continue;  // Only a hint: the file throws this again if it is really read.
      }
    }
  };
  // These threads only wait; the client's own thread moves the bytes.
  std::vector<std::jthread> waiters;
  for (size_t i = 1; i < std::min(prefixes.size(), kParallelRequests); ++i) waiters.emplace_back(work);
  work();
}

std::shared_ptr<const FileSet> open_web_folder(std::shared_ptr<HttpClient> client, Url url, std::string file) {
  return std::make_shared<WebFolder>(std::move(client), std::move(url), std::move(file));
}

}  // namespace lfm
