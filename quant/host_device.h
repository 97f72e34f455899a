#pragma once

/// Marks a function that both the host and a CUDA kernel call.
#ifdef __CUDACC__
#define LFM_HOST_DEVICE __host__ __device__ __forceinline__
#define LFM_UNROLL _Pragma("unroll")
#define LFM_ROLLED _Pragma("unroll 1")
#else
#define LFM_HOST_DEVICE inline
#define LFM_UNROLL
#define LFM_ROLLED
#endif
