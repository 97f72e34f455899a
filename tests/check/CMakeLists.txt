lfm_tests(check lfm_check)
