lfm_tests(ledger lfm_ledger lfm_plan)
target_compile_definitions(ledger_tests PRIVATE LFM_PROGRAM="$<TARGET_FILE:lfmtool>")
add_dependencies(ledger_tests lfmtool)
