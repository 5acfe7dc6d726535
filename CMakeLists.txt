cmake_minimum_required(VERSION 3.25)

# The header is the one place that holds the version.
file(STRINGS include/mla/mla.h version_lines REGEX "^#define MLA_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version_lines}")
list(JOIN version "." version)
project(mla VERSION ${version} DESCRIPTION "Multi-head Latent Attention" LANGUAGES C CXX)

set(MLA_GPU auto CACHE STRING "The GPU platform: auto, hip, cuda or none")
set_property(CACHE MLA_GPU PROPERTY STRINGS auto hip cuda none)
option(MLA_FP16 "Build the FP16 kernels" ON)
option(MLA_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(MLA_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Gpu.cmake)
include(cmake/Compile.cmake)
include(cmake/Library.cmake)
include(cmake/Program.cmake)
find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)

mla_add_library(mla ${MLA_PLATFORM})
add_library(mla::mla ALIAS mla)
mla_add_harness(mla_harness mla ${MLA_PLATFORM})
mla_add_program(mla_program mla_harness)
set_target_properties(mla_program PROPERTIES OUTPUT_NAME mla)
include(cmake/Install.cmake)

if(MLA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
