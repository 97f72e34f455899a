lfm_library(run PUBLIC lfm_model lfm_support)
lfm_use_highway(lfm_run)
