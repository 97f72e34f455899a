#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <string>

#include "formats/outage.h"
#include "lib/run/cuda/dispatch.h"
#include "lib/run/cuda/gpu.h"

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

/// bodies/thread.h says what each of these does.
struct Thread {
  int index, block_x, block_y;
  float* shared;

  /// From Hopper on, the next kernel may start as soon as this one has its inputs.
  static __device__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  static __device__ void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    const auto first = reinterpret_cast<uintptr_t>(address) / 16 * 16;
    if (bytes >= 16) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes / 16 * 16));
#endif
  }

  static __device__ void sync() { __syncthreads(); }
  static __device__ float exchange(float value, int mask) { return __shfl_xor_sync(0xFFFFFFFF, value, mask); }
  static __device__ uint32_t warp_max(uint32_t number) { return __reduce_max_sync(0xFFFFFFFF, number); }

  static __device__ uint32_t narrow(float a, float b, Type type) {
    uint32_t pair;
    if (type == Type::F16) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(b), "f"(a));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(b), "f"(a));
    }
    return pair;
  }

  static __device__ float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  static __device__ uint32_t shared_address(const void* place) { return __cvta_generic_to_shared(place); }

  static __device__ void copy(void* to, const void* from, bool is_real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(is_real ? 16 : 0)
                 : "memory");
  }

  static __device__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  template <bool kTransposed>
  static __device__ Quad load_tiles(const uint16_t* row) {
    Quad q;
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                   : "r"(shared_address(row))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                   : "r"(shared_address(row))
                   : "memory");
    }
    return q;
  }

  template <Type kType>
  static __device__ void multiply(const Quad& a, const Packet<uint32_t, 2>& b, Packet<float, 4>& sums) {
#define LFM_MMA(types)                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types               \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (kType == Type::F16) {
      LFM_MMA("f16.f16");
    } else {
      LFM_MMA("bf16.bf16");
    }
#undef LFM_MMA
  }
};

template <class Job, class Body>
__global__ void __launch_bounds__(Job::kThreads, Body::resident()) entry(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) float shared[];
  Thread thread{static_cast<int>(threadIdx.x), static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), shared};
  Body::call(job, thread);
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0));
  return value;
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

  Capacity capacity() const override { return capacity_; }

  std::shared_ptr<std::byte> allocate(size_t bytes, Place place) override {
    void* memory = nullptr;
    if (place == Place::Host) {
      check(cudaMallocHost(&memory, bytes));
      return owning(memory, cudaFreeHost);
    }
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
    return owning(memory, cudaFree);
  }

  // Pageable memory is staged before the call returns.
  void upload(Bytes from, void* to) override {
    check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream_.get()));
  }

  void download(const void* from, MutableBytes to) override {
    check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream_.get()));
    wait();
  }

  void wait() override { check(cudaStreamSynchronize(stream_.get())); }

  void copy(const void* from, void* to, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()));
  }

  void launch(const Kernel& kernel) override {
    dispatch(kernel, [&](const auto& job, auto body) { start(job, body); });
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
  std::shared_ptr<std::byte> owning(void* memory, cudaError_t (*release)(void*)) const {
    return {static_cast<std::byte*>(memory), [stream = stream_, release](std::byte* address) {
              cudaStreamSynchronize(stream.get());
              release(address);
            }};
  }

  template <class Job, class Body>
  void start(const Job& job, Body /*body*/) {
    const Grid grid = job.grid();
    const int64_t shared_bytes = grid.shared_floats * sizeof(float);
    if (shared_bytes > shared_limit_) fail("a matrix is too wide for this GPU's shared memory");
    if (shared_bytes > 48 << 10)
      check(cudaFuncSetAttribute(entry<Job, Body>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit_));
    cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = dim3(grid.x, grid.y),
                                    .blockDim = dim3(Job::kThreads),
                                    .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                    .stream = stream_.get(),
                                    .attrs = &overlap,
                                    .numAttrs = overlaps_ ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, entry<Job, Body>, job));
  }

  Capacity capacity_{attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrL2CacheSize)};
  int shared_limit_ = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  bool overlaps_ = attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  Cublas cublas_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace

std::unique_ptr<Gpu> open_gpu() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail(std::string("there is no usable NVIDIA GPU (") + cudaGetErrorString(status) + ")",
         "Install or update the NVIDIA driver, or use --device cpu");
  }
  if (attribute(cudaDevAttrComputeCapabilityMajor) < 8) fail("the GPU is older than compute capability 8.0");
  return std::make_unique<CudaGpu>();
}

}  // namespace lfm::cuda
