# Also builds on its own, against an installed libmla.
cmake_minimum_required(VERSION 3.25)
project(mla_examples LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
  find_package(mla REQUIRED)
endif()

foreach(name decode serve)
  add_executable(mla_example_${name} ${name}.c)
  target_link_libraries(mla_example_${name} PRIVATE mla::mla)
  if(NOT PROJECT_IS_TOP_LEVEL)
    mla_configure(mla_example_${name})
  endif()
endforeach()

if(TARGET CUDA::cudart_static)
  target_compile_definitions(mla_example_serve PRIVATE WITH_CUDA)
  target_link_libraries(mla_example_serve PRIVATE CUDA::cudart_static)
endif()
