lfm_library(edit PUBLIC lfm_check)
