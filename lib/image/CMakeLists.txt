lfm_library(image PUBLIC lfm_formats lfm_support PRIVATE PkgConfig::jpeg PkgConfig::spng)
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS -O3) # Vectorizes the sums along rows.
