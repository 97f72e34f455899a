lfm_library(quant PRIVATE PkgConfig::highway)
target_compile_options(lfm_quant PRIVATE -fno-tree-vectorize) # See targets.h.
