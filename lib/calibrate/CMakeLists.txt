lfm_library(calibrate PUBLIC lfm_run)
lfm_use_highway(lfm_calibrate)

# The built-in text becomes string literals.
foreach(name prose code languages chats)
  file(READ text/${name}.txt content)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"lfm(@content@)lfm\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS text/${name}.txt)
endforeach()
target_include_directories(lfm_calibrate PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
