lfm_library(model PUBLIC lfm_formats lfm_hub lfm_text lfm_image PRIVATE PkgConfig::pcre2)
