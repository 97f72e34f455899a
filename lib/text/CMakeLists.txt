lfm_library(text PUBLIC lfm_formats PRIVATE simdjson::simdjson PkgConfig::pcre2 PkgConfig::utf8proc)
