lfm_tests(verify lfm_convert lfm_edit lfm_verify)
target_compile_definitions(verify_tests PRIVATE LFM_PROGRAM="$<TARGET_FILE:lfmtool>")
add_dependencies(verify_tests lfmtool)
