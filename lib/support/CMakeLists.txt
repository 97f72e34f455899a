lfm_library(support PUBLIC Threads::Threads)
