lfm_library(convert PUBLIC lfm_plan lfm_support lfm_verify lfm_calibrate)
target_compile_definitions(lfm_convert PRIVATE LFM_VERSION="${PROJECT_VERSION}")
