find_package(Boost REQUIRED CONFIG COMPONENTS program_options)
lfm_library(plan PUBLIC lfm_model PRIVATE Boost::program_options)
