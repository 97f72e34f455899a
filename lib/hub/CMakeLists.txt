find_package(CURL REQUIRED)
lfm_library(hub PUBLIC lfm_formats PRIVATE CURL::libcurl Threads::Threads)
