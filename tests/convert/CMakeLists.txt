pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
lfm_tests(convert lfm_convert PkgConfig::httplib)
target_compile_definitions(convert_tests PRIVATE LFM_PROGRAM="$<TARGET_FILE:lfmtool>")
add_dependencies(convert_tests lfmtool)
