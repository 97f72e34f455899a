pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
lfm_tests(convert lfm_convert PkgConfig::httplib lfm_test_program)
