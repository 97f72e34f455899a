# Enables CUDA if a recent enough nvcc is there and works with the host compiler.
find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND AND TARGET CUDA::cublas)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(WARNING "nvcc does not work with this compiler, so there will be no CUDA backend. "
                    "Set CUDAHOSTCXX to a GCC that it takes, and delete ${PROJECT_BINARY_DIR}.")
  endif()
endif()
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to compile for; sm_80 code also runs on sm_86 and sm_89")
  set(CMAKE_CUDA_STANDARD 20) # The newest that nvcc 13.0 knows. The headers that gpu.cu includes keep to it.
  enable_language(CUDA)
  # nvcc may need an older GCC as its host compiler, whose libstdc++ must not take the place of ours.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES INCLUDE REGEX "cuda")
endif()
