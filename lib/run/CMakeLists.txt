lfm_library(run PUBLIC lfm_model lfm_support)
lfm_use_highway(lfm_run)

if(LFMTOOL_CUDA AND CMAKE_CUDA_COMPILER)
  # The runtime is linked statically and finds the driver itself, so the program needs no CUDA library to start.
  add_library(lfm_cuda OBJECT cuda/gpu.cu)
  target_include_directories(lfm_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(lfm_cuda PRIVATE -Xfatbin=-compress-all --compress-mode=size
                                          $<$<BOOL:${LFMTOOL_WERROR}>:--Werror=all-warnings>)
  target_sources(lfm_run PRIVATE $<TARGET_OBJECTS:lfm_cuda>)
  target_link_libraries(lfm_run PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  set_source_files_properties(cuda/gpu_absent.cpp PROPERTIES COMPILE_DEFINITIONS LFM_HAS_CUDA)
endif()
