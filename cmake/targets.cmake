# Settings that every target of the project shares.
function(lfm_configure target)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  # Without contraction, float results are the same on every instruction set unless the code asks for a fused operation.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off
                                           $<$<BOOL:${LFMTOOL_WERROR}>:-Werror>)
endfunction()

# lfm_library(NAME PUBLIC ... PRIVATE ...): the library lfm_NAME, from every source under the current folder.
function(lfm_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(lfm_${name} STATIC ${sources})
  lfm_configure(lfm_${name})
  target_link_libraries(lfm_${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY LFM_LIBRARIES lfm_${name})
endfunction()

# For a library with Highway kernels.
function(lfm_use_highway target)
  target_link_libraries(${target} PRIVATE PkgConfig::highway)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # The portable kernels then use real 128-bit vectors. Emulated ones are slow and take many minutes to compile.
    target_compile_options(${target} PRIVATE -mssse3)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
    # Highway's NEON target names this extension, and implicit constructors must agree with it. No kernel uses it.
    target_compile_options(${target} PRIVATE -march=armv8-a+crypto)
  endif()
endfunction()
