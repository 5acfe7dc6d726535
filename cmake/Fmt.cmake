# fmt is the parent project's, the system's, or else fetched.
if(NOT TARGET fmt::fmt-header-only)
  find_package(fmt 8 QUIET)
endif()
if(NOT TARGET fmt::fmt-header-only)
  message(STATUS "fmt 8 or later is not installed (Debian: libfmt-dev), so it is fetched")
  include(FetchContent)
  # Only its headers are wanted, so there is no folder to add.
  FetchContent_Declare(fmt GIT_REPOSITORY https://github.com/fmtlib/fmt.git GIT_TAG 11.2.0
    GIT_SHALLOW ON SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(fmt)
  add_library(fmt::fmt-header-only INTERFACE IMPORTED)
  target_include_directories(fmt::fmt-header-only INTERFACE ${fmt_SOURCE_DIR}/include)
  target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
endif()
