lfm_library(formats PUBLIC lfm_quant fmt::fmt nlohmann_json::nlohmann_json PRIVATE simdjson::simdjson)
