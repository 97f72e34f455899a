#include "lib/convert/sink.h"

#include <algorithm>

#include "formats/frames.h"

namespace lfm {
namespace {

constexpr const char* kWeightsName = "model.safetensors";

}  // namespace

Sink::Sink(const Artifact& artifact, OutputFile::Staging staging, const std::vector<WrittenFrame>& frames)
    : artifact_(artifact), end_(artifact.header.size() + (artifact.compress ? 0 : artifact.tensor_bytes())) {
  if (artifact.container == Container::Safetensors)
    folder_.emplace(artifact.path, staging == OutputFile::Staging::Resumed);
  file_.emplace(folder_ ? folder_->staging() / kWeightsName : artifact.path, staging);
  if (artifact.container == Container::Bundle) entries_ = bundle_entries(artifact);
  for (size_t i = 0; i < entries_.size(); ++i) entries_[i].stored_offset = artifact.offsets[i];
  if (!artifact.compress) file_->resize(artifact.weight_file_bytes);
  for (const WrittenFrame& frame : frames) note_frame(frame);
}

std::filesystem::path Sink::partial_weights(const Artifact& artifact) {
  return partial_path(artifact.container == Container::Safetensors ? partial_path(artifact.path) / kWeightsName
                                                                   : artifact.path);
}

void Sink::write(int64_t sequence, size_t tensor, uint64_t offset, Bytes bytes) {
  if (!artifact_.compress) return file_->write(artifact_.offsets[tensor] + offset, bytes);
  std::vector<std::byte> frame = compress_frame(entries_[tensor].tensor.type, bytes);
  const std::lock_guard lock(mutex_);
  waiting_[sequence] = {tensor, std::move(frame)};
}

void Sink::flush() {
  for (const auto& [sequence, chunk] : waiting_) {
    file_->write(end_, chunk.second);
    note_frame({chunk.first, static_cast<uint32_t>(chunk.second.size())});
  }
  waiting_.clear();
  file_->start_sync();
}

void Sink::note_frame(WrittenFrame frame) {
  BundleEntry& entry = entries_.at(frame.first);
  if (open_sizes_.empty()) entry.stored_offset = end_;
  frames_.push_back(frame);
  open_sizes_.push_back(frame.second);
  end_ += frame.second;
  if (open_sizes_.size() * entry.frame_bytes < entry.tensor.bytes) return;
  const Bytes table = std::as_bytes(std::span(open_sizes_));
  file_->write(end_, table);
  end_ += table.size();
  entry.stored_bytes = end_ - entry.stored_offset;
  open_sizes_.clear();
}

void Sink::finish() {
  if (artifact_.container != Container::Bundle) {
    // The header comes last, so that a partial file never looks like a model.
    file_->write(0, artifact_.header);
    for (const auto& [name, content] : artifact_.assets) {
      std::filesystem::create_directories((folder_->staging() / name).parent_path());
      write_whole_file(folder_->staging() / name, content);
    }
    return;
  }
  std::ranges::sort(entries_, {}, &BundleEntry::stored_offset);
  const SourcePtr written = file_->contents();
  for (BundleEntry& entry : entries_) entry.checksum = checksum_of(*written, entry.stored_offset, entry.stored_bytes);
  for (const auto& [name, content] : artifact_.assets) append_asset(name, content);
  write_bundle_header();
}

void Sink::add_asset(const std::string& name, const std::string& content) {
  append_asset(name, content);
  write_bundle_header();
}

void Sink::append_asset(const std::string& name, const std::string& content) {
  entries_.emplace_back(asset_entry(name, content)).checksum =
      checksum_of(*memory_source(name, content), 0, content.size());
  file_->write(std::exchange(end_, end_ + content.size()), content);
}

void Sink::write_bundle_header() {
  file_->resize(end_);
  file_->write(0, bundle_header(artifact_.bundle, entries_, artifact_.header.size()));
}

uint64_t Sink::commit(bool replace) {
  file_->commit(replace);
  if (folder_) folder_->commit(replace);
  return artifact_.container == Container::Bundle ? end_ : artifact_.bytes();
}

void Sink::keep_partial(bool keep) {
  file_->keep_partial(keep);
  if (folder_) folder_->keep_partial(keep);
}

}  // namespace lfm
