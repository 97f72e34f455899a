lfm_library(hub PUBLIC lfm_formats PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Only the headers: libcurl.cpp loads the library.
find_package(CURL REQUIRED)
target_include_directories(lfm_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
