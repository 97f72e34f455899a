lfm_tests(formats)
