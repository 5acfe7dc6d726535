# Also builds on its own, against an installed libmla.
cmake_minimum_required(VERSION 3.25)
project(mla_examples LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
  find_package(mla REQUIRED)
endif()

add_executable(mla_example_decode decode.c)
target_link_libraries(mla_example_decode PRIVATE mla::mla)

if(NOT PROJECT_IS_TOP_LEVEL)
  mla_configure(mla_example_decode)
endif()
