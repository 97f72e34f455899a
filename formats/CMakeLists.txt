pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
lfm_library(formats PUBLIC lfm_quant fmt::fmt nlohmann_json::nlohmann_json
            PRIVATE simdjson::simdjson PkgConfig::zstd PkgConfig::xxhash)
set_source_files_properties(frames.cpp PROPERTIES COMPILE_OPTIONS -O3) # Vectorizes the splitting of byte planes.
