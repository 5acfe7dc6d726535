# Also builds on its own, against an installed libmla.
cmake_minimum_required(VERSION 3.25)
project(mla_examples LANGUAGES C CXX)

if(NOT TARGET mla::mla)
  find_package(mla REQUIRED)
endif()

function(add_example name source)
  add_executable(mla_example_${name} ${source})
  target_link_libraries(mla_example_${name} PRIVATE mla::mla ${ARGN})
  if(COMMAND mla_configure)
    mla_configure(mla_example_${name})
  endif()
endfunction()

add_example(decode decode.c)
add_example(decode_cpp decode.cpp)
add_example(serve serve.c)
if(TARGET CUDA::cudart_static)
  target_compile_definitions(mla_example_serve PRIVATE WITH_CUDA)
  target_link_libraries(mla_example_serve PRIVATE CUDA::cudart_static)
endif()

find_package(MPI COMPONENTS C QUIET)
if(MPI_C_FOUND)
  add_example(sharded sharded.c MPI::MPI_C m)
endif()
