# A relocatable prefix with the library, the header, the program, find_package(mla) and mla.pc.
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(mla_program PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
# ROCm's libraries are seldom on the loader's path.
set_target_properties(mla mla_program PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS mla EXPORT mla)
install(TARGETS mla_program)
install(DIRECTORY include/mla TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/mla)
install(EXPORT mla NAMESPACE mla:: FILE mlaConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(mlaConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mlaConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/mla.pc.in mla.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mla.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
