lfm_library(formats PUBLIC lfm_quant fmt::fmt nlohmann_json::nlohmann_json
            PRIVATE simdjson::simdjson PkgConfig::zstd PkgConfig::xxhash)
set_source_files_properties(frames.cpp PROPERTIES COMPILE_OPTIONS -O3) # Vectorizes the splitting of byte planes.
