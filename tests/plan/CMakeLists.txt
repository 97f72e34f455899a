lfm_tests(plan lfm_plan)
