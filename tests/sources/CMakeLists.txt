lfm_tests(sources lfm_model lfm_test_program)
