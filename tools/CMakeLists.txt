find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(lfmtool ${sources})
lfm_configure(lfmtool)
set_target_properties(lfmtool PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(lfmtool PRIVATE LFM_VERSION="${PROJECT_VERSION}")
get_property(libraries GLOBAL PROPERTY LFM_LIBRARIES)
target_link_libraries(lfmtool PRIVATE ${libraries} CLI11::CLI11 PkgConfig::utf8proc)
