cmake_minimum_required(VERSION 4.4)
project(lfmtool VERSION 0.3.0 LANGUAGES CXX
        DESCRIPTION "Inspect, convert, verify and run language models")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is GCC ${CMAKE_CXX_COMPILER_VERSION}, and lfmtool needs 16 or later. "
                      "Set CXX to such a compiler, and delete ${PROJECT_BINARY_DIR}.")
endif()

option(LFMTOOL_TESTS "Build the tests and benchmarks" ON)
option(LFMTOOL_CUDA "Build the CUDA backend if nvcc is found" ON)
option(LFMTOOL_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF) # There are none, and the scan is a second pass over every file.
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
if(LFMTOOL_CUDA)
  include(cmake/cuda.cmake)
endif()
include(cmake/targets.cmake)

# Each folder may use only those above it.
foreach(folder quant formats lib/support lib/hub lib/text lib/image lib/model lib/check lib/plan lib/ledger lib/run
               lib/verify lib/calibrate lib/convert lib/edit tools)
  add_subdirectory(${folder})
endforeach()
include(cmake/install.cmake)

if(LFMTOOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
