lfm_library(hub PUBLIC lfm_formats PRIVATE CURL::libcurl Threads::Threads)
