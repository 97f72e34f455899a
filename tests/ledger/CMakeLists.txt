lfm_tests(ledger lfm_ledger lfm_plan lfm_test_program)
