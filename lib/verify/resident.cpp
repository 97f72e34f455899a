#include "lib/verify/resident.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "lib/hub/remote_files.h"
#include "lib/support/thread_pool.h"

namespace lfm {
namespace {

constexpr uint64_t kReadBytes = 8 << 20;
constexpr int kReadsInFlight = 16;

double memory_bytes() {
  return static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
}

}  // namespace

bool fits_in_memory(const Model& model, double share) {
  double bytes = 0;
  for (const Weight& weight : model.weights) bytes += static_cast<double>(weight.tensor.bytes);
  return bytes < share * memory_bytes();
}

void hold_remote_files(const Checkpoint& checkpoint, const Progress& progress) {
  std::vector<const RemoteFile*> files;
  double total = 0;
  for (const SourcePtr& source : checkpoint.weight_files) {
    const auto* file = dynamic_cast<const RemoteFile*>(source.get());
    if (file == nullptr || file->is_held()) continue;
    files.push_back(file);
    total += static_cast<double>(file->size());
  }
  if (files.empty() || total > memory_bytes() / 3) return;
  ThreadPool pool(kReadsInFlight);
  std::mutex mutex;
  uint64_t done = 0;
  for (const RemoteFile* file : files) {
    std::string content(file->size(), '\0');
    const MutableBytes bytes = std::as_writable_bytes(std::span(content));
    pool.for_each((bytes.size() + kReadBytes - 1) / kReadBytes, [&](int64_t piece, int /*thread*/) {
      const uint64_t offset = piece * kReadBytes, size = std::min(kReadBytes, bytes.size() - offset);
      file->read(offset, bytes.subspan(offset, size));
      const std::lock_guard lock(mutex);
      if (progress) progress("fetching weights", done += size, static_cast<uint64_t>(total));
    });
    file->hold(std::move(content));
  }
}

}  // namespace lfm
