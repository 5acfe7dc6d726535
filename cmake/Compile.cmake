# How this project's own files are compiled. A platform is cuda, hip, none or sim; the last is the
# HIP source on the tests' wave simulator. Each but none has a target mla_<platform>_runtime.

# Compiled in, so that nothing of fmt is needed at run time.
set(MLA_FMT fmt::fmt-header-only)

function(mla_configure target)
  set_target_properties(${target} PROPERTIES
    C_STANDARD 99 CXX_STANDARD 20 CUDA_STANDARD 20 HIP_STANDARD 20
    CXX_STANDARD_REQUIRED ON C_EXTENSIONS OFF CXX_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden HIP_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ${mla_SOURCE_DIR} ${mla_SOURCE_DIR}/include)
  target_link_libraries(${target} PRIVATE ${MLA_FMT} Threads::Threads)
  target_compile_definitions(${target} PRIVATE MLA_FP16=$<BOOL:${MLA_FP16}>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX,HIP>:-Wall;-Wextra;-Wshadow;-Wpedantic>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
  if(MLA_WERROR)
    set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ON)
  endif()
endfunction()

# Most of a host file's time goes into the headers, fmt's above all.
function(mla_compile_in_batches target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${MLA_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

function(mla_use_platform target platform)
  target_compile_definitions(${target} PRIVATE
    MLA_GPU_CUDA=$<STREQUAL:${platform},cuda>
    "MLA_GPU_HIP=$<IN_LIST:${platform},hip;sim>")
  if(NOT platform STREQUAL "none")
    target_link_libraries(${target} PRIVATE mla_${platform}_runtime)
  endif()
endfunction()
