#pragma once

#include "lib/run/backend.h"
#include "lib/run/cuda/gpu.h"

namespace lfm::cuda {

/// `program` outlives the result.
std::unique_ptr<Backend> make_backend(const Program& program, Precision precision, std::unique_ptr<Gpu> gpu);

}  // namespace lfm::cuda
