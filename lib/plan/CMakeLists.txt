lfm_library(plan PUBLIC lfm_model PRIVATE Boost::program_options)
