# libggml-mla.so, a back end that llama.cpp loads. It holds its own copy of libmla, and finds ggml's
# functions in the program that loads it, so it needs only ggml's headers.
set(ggml ${MLA_LLAMA_CPP}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "MLA_LLAMA_CPP is ${MLA_LLAMA_CPP}, which has no ggml/src/ggml-backend-impl.h; "
    "it must be llama.cpp's source tree")
endif()

add_library(mla_ggml MODULE src/integrations/ggml/attention.cpp src/integrations/ggml/backend.cpp
  src/integrations/ggml/key_lists.cpp src/integrations/ggml/threads.cpp)
mla_configure(mla_ggml)
target_include_directories(mla_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_link_libraries(mla_ggml PRIVATE mla_static)
target_link_options(mla_ggml PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(mla_ggml PROPERTIES OUTPUT_NAME ggml-mla)
if(MLA_INSTALL)
  install(TARGETS mla_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
