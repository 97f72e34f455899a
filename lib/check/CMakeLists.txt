lfm_library(check PUBLIC lfm_model lfm_support)
