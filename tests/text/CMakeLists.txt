lfm_tests(text lfm_text)
