#include "formats/error.h"
#include "lib/run/cuda/gpu.h"

#ifndef LFM_HAS_CUDA
std::unique_ptr<lfm::cuda::Gpu> lfm::cuda::open_gpu() {
  throw Error("--device cuda", "this lfmtool was built without CUDA",
              "Use --device cpu, or build it again with nvcc on the PATH");
}
#endif
