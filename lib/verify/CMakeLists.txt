lfm_library(verify PUBLIC lfm_check lfm_run PRIVATE PkgConfig::zstd)
set_source_files_properties(tensors.cpp PROPERTIES COMPILE_OPTIONS -O3) # Vectorizes the sums of squares.
