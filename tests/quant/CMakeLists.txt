lfm_tests(quant lfm_quant)
