# libfatwood, static and shared, with its header and its package files. It lacks the lowering of ATen.
include(CMakePackageConfigHelpers)

set(objects "$<FILTER:$<TARGET_OBJECTS:fatwood_core>,EXCLUDE,/src/aten/|/artifact/write>")
foreach(kind static shared)
  string(TOUPPER ${kind} KIND)
  add_library(${kind} ${KIND} ${objects})
  add_dependencies(${kind} fatwood_core)
  set_target_properties(${kind} PROPERTIES OUTPUT_NAME fatwood LINKER_LANGUAGE C)
  target_include_directories(${kind} INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${kind} PRIVATE ${system_libraries})
endforeach()
set_target_properties(shared PROPERTIES EXPORT_NAME fatwood VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(static PROPERTIES EXPORT_NAME fatwood_static)
if(WIN32) # The names that Microsoft's linker looks for.
  set_target_properties(shared PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
elseif(NOT APPLE)
  target_link_options(shared PRIVATE LINKER:--no-undefined)
endif()

set(packages ${CMAKE_INSTALL_LIBDIR}/cmake/fatwood)
install(TARGETS static shared EXPORT fatwood)
install(FILES include/fatwood.h TYPE INCLUDE)
install(EXPORT fatwood NAMESPACE fatwood:: FILE fatwood-config.cmake DESTINATION ${packages})
write_basic_package_version_file(fatwood-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fatwood-config-version.cmake DESTINATION ${packages})

# Its paths are relative to the file, so that the prefix may be chosen when it is installed.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM system_libraries PREPEND -l OUTPUT_VARIABLE flags)
list(JOIN flags " " private_libraries)
configure_file(cmake/fatwood.pc.in fatwood.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fatwood.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
