#pragma once

#include "lib/support/thread_pool.h"

namespace lfm {

/// The bytes per second at which the pool's threads read a buffer far larger than the caches: decoding's ceiling.
double measure_read_bandwidth(ThreadPool& pool);

}  // namespace lfm
