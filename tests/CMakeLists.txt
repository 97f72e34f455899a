find_package(GTest REQUIRED)
include(GoogleTest)

add_library(lfm_testing STATIC support/testing.cpp)
lfm_configure(lfm_testing)
target_compile_definitions(lfm_testing PRIVATE LFM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(lfm_testing PUBLIC lfm_formats GTest::gtest_main)

add_library(lfm_test_program STATIC support/program.cpp)
lfm_configure(lfm_test_program)
target_compile_definitions(lfm_test_program PRIVATE LFM_PROGRAM="$<TARGET_FILE:lfmtool>")
target_link_libraries(lfm_test_program PUBLIC lfm_testing)
add_dependencies(lfm_test_program lfmtool)

# lfm_tests(NAME LIBRARY...): the program NAME_tests, from every source in the current folder.
function(lfm_tests name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_tests ${sources})
  lfm_configure(${name}_tests)
  target_compile_options(${name}_tests PRIVATE -O0) # The tests' own code costs more to optimize than to run.
  target_link_libraries(${name}_tests PRIVATE lfm_testing ${ARGN})
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder ${folders})
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
