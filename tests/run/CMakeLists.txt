find_package(Boost REQUIRED CONFIG COMPONENTS context)
lfm_tests(run lfm_run lfm_test_program Boost::context)
set_source_files_properties(simulated_gpu.cpp PROPERTIES COMPILE_OPTIONS -O1) # It runs millions of threads.
