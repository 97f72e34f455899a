add_test(NAME Install.ProgramManualCompletionAndLibraryWorkOutsideTheCheckout
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER}
                 "${CMAKE_CXX_FLAGS}")

# Never built here. It gives the linter the example's compile command.
add_library(example_ledger OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/ledger/ledger.cpp)
target_link_libraries(example_ledger PRIVATE lfm)
