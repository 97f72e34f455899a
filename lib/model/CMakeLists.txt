pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
lfm_library(model PUBLIC lfm_formats lfm_hub lfm_text PRIVATE PkgConfig::pcre2)
