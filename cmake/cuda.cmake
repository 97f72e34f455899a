# Enables CUDA if a recent enough nvcc is there and works with the host compiler.
find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND AND TARGET CUDA::cublas)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to compile for; sm_80 code also runs on sm_86 and sm_89")
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake knows this itself only from 3.25.2.
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
