lfm_tests(verify lfm_convert lfm_edit lfm_verify lfm_test_program)
