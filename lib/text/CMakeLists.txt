pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

lfm_library(text PUBLIC lfm_formats PRIVATE simdjson::simdjson PkgConfig::pcre2 PkgConfig::utf8proc)
