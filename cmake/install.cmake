# Two components: "program", which the packages hold, and "library", for find_package(lfmtool).
include(CMakePackageConfigHelpers)

add_custom_command(
  OUTPUT lfmtool.1 lfmtool.bash
  COMMAND lfmtool --manual > lfmtool.1
  COMMAND lfmtool --completion > lfmtool.bash
  DEPENDS lfmtool)
add_custom_target(manual ALL DEPENDS lfmtool.1 lfmtool.bash)

# A compiler that is newer than the system has a C++ runtime that other machines lack, so the program takes it along.
foreach(name libstdc++.so.6 libgcc_s.so.1)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${name} OUTPUT_VARIABLE runtime
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH ${runtime} runtime)
  if(EXISTS ${runtime} AND NOT runtime MATCHES "^(/usr)?/lib(64|/${CMAKE_LIBRARY_ARCHITECTURE})?/[^/]+$")
    install(FILES ${runtime} RENAME ${name} DESTINATION ${CMAKE_INSTALL_LIBDIR}/lfmtool COMPONENT program)
    cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE way)
    set_target_properties(lfmtool PROPERTIES INSTALL_RPATH $ORIGIN/${way}/lfmtool)
  endif()
endforeach()

install(TARGETS lfmtool COMPONENT program)
install(FILES ${PROJECT_BINARY_DIR}/lfmtool.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 COMPONENT program)
install(FILES ${PROJECT_BINARY_DIR}/lfmtool.bash RENAME lfmtool
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions COMPONENT program)
install(FILES README.md CHANGELOG.md TYPE DOC COMPONENT program)
install(DIRECTORY docs TYPE DOC COMPONENT program)

get_property(libraries GLOBAL PROPERTY LFM_LIBRARIES)
add_library(lfm INTERFACE)
set_target_properties(lfm PROPERTIES EXPORT_NAME lfmtool)
target_link_libraries(lfm INTERFACE ${libraries})
target_compile_features(lfm INTERFACE cxx_std_23)
target_include_directories(lfm INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/lfmtool>)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/lfmtool)
install(TARGETS lfm ${libraries} EXPORT lfmtool-targets ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/lfmtool COMPONENT library)
install(EXPORT lfmtool-targets NAMESPACE lfmtool:: DESTINATION ${package} COMPONENT library)
install(DIRECTORY quant formats lib DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lfmtool COMPONENT library
        FILES_MATCHING PATTERN *.h PATTERN *-inl.h EXCLUDE PATTERN libcurl.h EXCLUDE)
set(LFMTOOL_HAS_CUDA OFF)
if(TARGET lfm_cuda)
  set(LFMTOOL_HAS_CUDA ON)
endif()
configure_file(cmake/lfmtool-config.cmake.in lfmtool-config.cmake @ONLY)
write_basic_package_version_file(lfmtool-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/dependencies.cmake ${PROJECT_BINARY_DIR}/lfmtool-config.cmake
              ${PROJECT_BINARY_DIR}/lfmtool-config-version.cmake DESTINATION ${package} COMPONENT library)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} lfmtool program /)
set(CPACK_PACKAGE_CONTACT "The lfmtool project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS libcurl4) # Loaded on first use, where dpkg cannot see it.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
include(CPack)
