lfm_library(model PUBLIC lfm_formats lfm_hub lfm_text PRIVATE PkgConfig::pcre2)
