lfm_tests(damage lfm_convert lfm_ledger lfm_test_program)

# scripts/fuzz builds this, with clang.
add_executable(fuzz EXCLUDE_FROM_ALL fuzz/fuzz.cpp parsers.cpp)
lfm_configure(fuzz)
target_link_libraries(fuzz PRIVATE lfm_testing lfm_convert lfm_ledger)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
