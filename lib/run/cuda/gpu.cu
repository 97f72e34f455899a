#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <string>

#include "formats/outage.h"
#include "lib/run/cuda/gpu.h"
#include "lib/run/cuda/kernel_bodies.h"

namespace lfm::cuda {
namespace {

[[noreturn]] void fail(const std::string& cause, const std::string& fix = "Use --device cpu") {
  throw Outage("--device cuda", cause, fix);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) fail(std::string("CUDA failed (") + cudaGetErrorString(status) + ")");
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed with status " + std::to_string(status));
}

struct Thread {
  int index, block_x, block_y;
  float* shared;

  __device__ void sync() const { __syncthreads(); }
  __device__ float exchange(float value, int mask) const { return __shfl_xor_sync(0xFFFFFFFF, value, mask); }
  static __device__ uint16_t narrow(float value, Type type) {
    return type == Type::F16 ? __half_as_ushort(__float2half_rn(value))
                             : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
};

template <class Job, class Body>
__global__ void __launch_bounds__(Job::kThreads) entry(const Job job) {
  __shared__ __align__(16) float shared[Job::kSharedFloats + 1];
  Thread thread{static_cast<int>(threadIdx.x), static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), shared};
  Body::call(job, thread);
}

/// cuBLAS is loaded on demand, so that the program starts on a machine without it. It stays loaded.
struct Cublas {
  using Multiply = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                                      const void*, cudaDataType, int, long long, const void*, cudaDataType, int,
                                      long long, const void*, void*, cudaDataType, int, long long, int,
                                      cublasComputeType_t, cublasGemmAlgo_t);
  static_assert(sizeof(static_cast<Multiply>(&cublasGemmStridedBatchedEx)) > 0, "the header must declare this form");

  template <class Function>
  static Function find(const char* name) {
    const std::string file = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
    void* library = dlopen(file.c_str(), RTLD_NOW);
    if (library == nullptr) library = dlopen(("/usr/local/cuda/lib64/" + file).c_str(), RTLD_NOW);
    void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
    if (symbol == nullptr)
      fail(file + " cannot be loaded", "Install cuBLAS and add its folder to LD_LIBRARY_PATH, or use --device cpu");
    return reinterpret_cast<Function>(symbol);
  }

  decltype(&cublasCreate_v2) create = find<decltype(create)>("cublasCreate_v2");
  decltype(&cublasDestroy_v2) destroy = find<decltype(destroy)>("cublasDestroy_v2");
  decltype(&cublasSetStream_v2) set_stream = find<decltype(set_stream)>("cublasSetStream_v2");
  Multiply multiply = find<Multiply>("cublasGemmStridedBatchedEx");
};

class CudaGpu final : public Gpu {
 public:
  CudaGpu() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream, cudaStreamDestroy);
    cublasHandle_t handle = nullptr;
    check(cublas_.create(&handle));
    handle_.reset(handle, cublas_.destroy);
    check(cublas_.set_stream(handle, stream));
  }

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      size_t free = 0, total = 0;
      cudaMemGetInfo(&free, &total);
      fail("the GPU is out of memory: " + std::to_string(bytes >> 20) + " MiB more are needed, and " +
               std::to_string(free >> 20) + " of its " + std::to_string(total >> 20) + " are free",
           "Use a smaller type or context, or --device cpu");
    }
    check(status);
    return {static_cast<std::byte*>(memory), [stream = stream_](std::byte* address) {
              cudaStreamSynchronize(stream.get());
              cudaFree(address);
            }};
  }

  // Pageable memory is staged before the call returns.
  void upload(Bytes from, void* to) override {
    check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream_.get()));
  }

  void download(const void* from, MutableBytes to) override {
    check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  void copy(const void* from, void* to, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()));
  }

  void launch(const Kernel& kernel) override {
    dispatch(kernel, [&](const auto& job, auto body) { start(job, body); });
    check(cudaGetLastError());
  }

  // cuBLAS is column-major, so it is asked for the transpose: outᵀ = rightᵀ × leftᵀ.
  void multiply(const Gemm& gemm) override {
    const cudaDataType type = gemm.type == Type::F32 ? CUDA_R_32F : gemm.type == Type::F16 ? CUDA_R_16F : CUDA_R_16BF;
    const float one = 1, kept = gemm.add ? 1 : 0;
    check(cublas_.multiply(handle_.get(), gemm.transposes_right ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N, gemm.columns,
                           gemm.rows, gemm.depth, &one, gemm.right.data, type, gemm.right.row_stride,
                           gemm.right.batch_stride, gemm.left.data, type, gemm.left.row_stride, gemm.left.batch_stride,
                           &kept, gemm.out, CUDA_R_32F, gemm.out_row_stride, gemm.out_batch_stride, gemm.batch,
                           CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  std::function<void()> record(const std::function<void()>& work) override {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed));
    work();
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream_.get(), &graph));
    cudaGraphExec_t instance = nullptr;
    const cudaError_t status = cudaGraphInstantiateWithFlags(&instance, graph, 0);
    cudaGraphDestroy(graph);
    check(status);
    return [owned = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy), stream = stream_] {
      check(cudaGraphLaunch(owned.get(), stream.get()));
    };
  }

 private:
  template <class Job, class Body>
  void start(const Job& job, Body /*body*/) {
    const Grid grid = job.grid();
    entry<Job, Body><<<dim3(grid.x, grid.y), Job::kThreads, 0, stream_.get()>>>(job);
  }

  Cublas cublas_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace

std::unique_ptr<Gpu> open_gpu() {
  int count = 0, major = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail(std::string("there is no usable NVIDIA GPU (") + cudaGetErrorString(status) + ")",
         "Install or update the NVIDIA driver, or use --device cpu");
  }
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  if (major < 8) fail("the GPU is older than compute capability 8.0");
  return std::make_unique<CudaGpu>();
}

}  // namespace lfm::cuda
