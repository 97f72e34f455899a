lfm_library(formats PUBLIC fmt::fmt nlohmann_json::nlohmann_json PRIVATE simdjson::simdjson)
