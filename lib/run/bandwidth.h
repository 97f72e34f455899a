#pragma once

#include "lib/run/cpu/buffer.h"
#include "lib/support/thread_pool.h"

namespace lfm {

/// Reads a buffer that is far larger than any cache.
class BandwidthMeter {
 public:
  explicit BandwidthMeter(ThreadPool& pool);

  /// In bytes per second, over a few passes. On a shared host this moves from one second to the next, so measure it
  /// beside what it is compared with.
  double measure() const;

 private:
  ThreadPool& pool_;
  cpu::Buffer<std::byte> buffer_;
};

}  // namespace lfm
