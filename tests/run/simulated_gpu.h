#pragma once

#include "lib/run/cuda/gpu.h"

namespace lfm::testing {

/// Runs the real kernel bodies on the host, each CUDA thread as a coroutine, and cuBLAS's part in plain loops. Fresh
/// memory holds NaNs, and a block whose threads do not all reach a barrier fails. It shows only some races, and no
/// speed.
std::unique_ptr<cuda::Gpu> simulated_gpu();

}  // namespace lfm::testing
