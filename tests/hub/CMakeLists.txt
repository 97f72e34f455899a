pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
lfm_tests(hub lfm_hub lfm_model PkgConfig::httplib)
