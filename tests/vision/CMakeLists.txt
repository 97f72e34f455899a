lfm_tests(vision lfm_convert lfm_test_program)
