lfm_library(quant)
lfm_use_highway(lfm_quant)
