lfm_tests(run lfm_run)
