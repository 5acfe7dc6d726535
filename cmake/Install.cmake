# A relocatable prefix with the libraries, the headers, the program, find_package(mla) and mla.pc,
# and CPack's packages of it.
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(mla_program PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
# ROCm's libraries are seldom on the loader's path.
set_target_properties(mla mla_program PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS mla EXPORT mlaShared)
# The Rust crate builds and installs this component alone.
install(TARGETS mla_static EXPORT mlaStatic COMPONENT static)
install(TARGETS mla_program)
install(DIRECTORY include/mla TYPE INCLUDE COMPONENT static)
install(FILES LICENSE TYPE DOC)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/mla)
install(EXPORT mlaShared NAMESPACE mla:: DESTINATION ${package_dir})
install(EXPORT mlaStatic NAMESPACE mla:: DESTINATION ${package_dir})
configure_package_config_file(cmake/mlaConfig.cmake.in mlaConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(mlaConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${mla_BINARY_DIR}/mlaConfig.cmake ${mla_BINARY_DIR}/mlaConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN MLA_SYSTEM_LIBRARIES " -l" system_libraries)
configure_file(cmake/mla.pc.in mla.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mla.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT static)

if(PROJECT_IS_TOP_LEVEL)
  string(REPLACE none cpu flavour ${MLA_PLATFORM})
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_NAME libmla)
  set(CPACK_PACKAGE_FILE_NAME libmla-${mla_VERSION}-${flavour}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_PACKAGE_CONTACT "The libmla contributors")
  set(CPACK_PACKAGE_DESCRIPTION "Libraries, headers and the mla program, in a ${flavour} build.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_PACKAGE_SECTION libs)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  if(MLA_PLATFORM STREQUAL "hip")
    # ROCm's library is seldom one that dpkg knows the package of.
    set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS OFF)
    set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6, libstdc++6")
  endif()
  include(CPack)
endif()
