# The shared and the static library. The tests make more from the same parts, for the simulator.

# The portable GPU kernels: those that depend only on the size of a wave, and the others.
set(MLA_WAVE_KERNELS kernels/ops/cache/cache.hip kernels/gpu/combine.hip kernels/gpu/planner.hip
  kernels/hip/float_form.hip kernels/hip/repair.hip kernels/ops/align/aligned_queries.hip
  kernels/ops/merge/merge.hip kernels/ops/prepare/prepare.hip kernels/ops/window/window.hip ${MLA_OPERATOR_WAVE})
set(MLA_MATRIX_KERNELS kernels/hip/attention.hip ${MLA_OPERATOR_MATRIX})

# What the static library needs besides its GPU runtime, also where a C compiler links it.
set(MLA_SYSTEM_LIBRARIES stdc++ m pthread dl rt)

# A file of kernels/cpu for one instruction set.
function(mla_add_simd library file table)
  add_library(${library}_${table} OBJECT ${mla_SOURCE_DIR}/kernels/cpu/${file})
  mla_configure(${library}_${table})
  target_compile_definitions(${library}_${table} PRIVATE MLA_SIMD=${table})
  target_compile_options(${library}_${table} PRIVATE -ffp-contract=fast ${ARGN})
  set(objects ${objects} ${library}_${table} PARENT_SCOPE)
endfunction()

function(mla_add_hopper library)
  set(sources narrow/attention.cu prefill/attention.cu quantized/attention.cu wgmma/attention.cu
    list_unions.cu tensor_map.cpp)
  list(TRANSFORM sources PREPEND kernels/hopper/)
  list(APPEND sources ${MLA_OPERATOR_HOPPER})
  list(TRANSFORM sources PREPEND ${mla_SOURCE_DIR}/)
  add_library(${library}_hopper OBJECT ${sources})
  mla_configure(${library}_hopper)
  mla_use_platform(${library}_hopper cuda)
  # wgmma exists on sm_90a alone, which CMake 3.25 cannot spell.
  set_target_properties(${library}_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${library}_hopper PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
endfunction()

# All but the GPU kernels. Leaves the object libraries in <name>_OBJECTS.
function(mla_add_host_objects name platform)
  set(sources
    src/api/attention.cpp src/api/cache.cpp src/api/context.cpp src/api/describe.cpp
    src/api/describe_cache.cpp src/api/describe_keys.cpp src/api/describe_mask.cpp
    src/api/describe_prepare.cpp
    src/api/layout.cpp src/api/memory.cpp src/api/merge.cpp src/api/prepare.cpp
    src/api/query_copy.cpp src/api/status.cpp
    src/core/attend.cpp src/core/cascade.cpp src/core/context.cpp src/core/features.cpp
    src/core/kernel_table.cpp src/core/list_unions.cpp src/core/schedule.cpp
    src/runtime/cpu_device.cpp src/runtime/cpu_quota.cpp src/runtime/thread_pool.cpp
    kernels/cpu/attention.cpp kernels/cpu/plan_combine.cpp kernels/cpu/processor.cpp
    kernels/ops/cache/cpu.cpp kernels/ops/merge/cpu.cpp kernels/ops/prepare/cpu.cpp
    kernels/ops/window/cpu.cpp ${MLA_OPERATOR_HOST})
  if(NOT platform STREQUAL "none")
    list(APPEND sources src/runtime/gpu_binding.cpp src/runtime/gpu_device.cpp)
  endif()
  list(TRANSFORM sources PREPEND ${mla_SOURCE_DIR}/)
  add_library(${name} OBJECT ${sources})
  set(objects ${name})
  mla_configure(${name})
  mla_use_platform(${name} ${platform})
  mla_compile_in_batches(${name})

  mla_add_simd(${name} simd.cpp kPortableSimd)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    mla_add_simd(${name} simd.cpp kAvx2Simd -mavx2 -mfma -mf16c)
    mla_add_simd(${name} simd.cpp kAvx512Simd -mavx512f -mavx512bw -mf16c)
    mla_add_simd(${name} integers.cpp kAvx2Int16Products -mavx2 -mfma)
    mla_add_simd(${name} integers.cpp kAvx512Int16Products -mavx512f -mavx512bw -mavx512vnni)
    mla_add_simd(${name} pairs_x86.cpp pairs -mavx512f -mavx512bw -mavx512bf16 -mamx-tile -mamx-bf16)
  elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    mla_add_simd(${name} pairs_arm.cpp pairs -march=armv8.2-a+bf16)
  endif()

  target_compile_definitions(${name} PRIVATE MLA_HOPPER=$<BOOL:${MLA_HOPPER}>
    MLA_SELECT=$<BOOL:${MLA_SELECT}> MLA_VSA=$<BOOL:${MLA_VSA}> MLA_SCAN=$<BOOL:${MLA_SCAN}>
    MLA_BACKWARD=$<BOOL:${MLA_BACKWARD}>)
  configure_file(${mla_SOURCE_DIR}/src/api/build_info.hpp.in ${name}_generated/build_info.hpp @ONLY)
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}_generated)
  set(${name}_OBJECTS ${objects} PARENT_SCOPE)
endfunction()

# The other arguments are object libraries.
function(mla_gather_objects name type)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:\\0>")
  add_library(${name} ${type} ${ARGN})
  target_include_directories(${name} INTERFACE
    $<BUILD_INTERFACE:${mla_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

function(mla_link_library name platform)
  mla_gather_objects(${name} SHARED ${ARGN})
  mla_configure(${name})
  mla_use_platform(${name} ${platform})
  set(exports ${mla_SOURCE_DIR}/cmake/exports.map)
  target_link_options(${name} PRIVATE LINKER:--version-script=${exports})
  # Every release runs the programs of the ones before, so the SONAME stays.
  set_target_properties(${name} PROPERTIES VERSION ${mla_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})
endfunction()

function(mla_add_libraries platform)
  mla_add_host_objects(mla_host ${platform})
  set(objects ${mla_host_OBJECTS})
  if(NOT platform STREQUAL "none")
    set(kernels ${MLA_MATRIX_KERNELS} ${MLA_WAVE_KERNELS})
    list(TRANSFORM kernels PREPEND ${mla_SOURCE_DIR}/)
    string(TOUPPER ${platform} language)
    set_source_files_properties(${kernels} PROPERTIES LANGUAGE ${language})
    set_source_files_properties(${mla_SOURCE_DIR}/kernels/hip/attention.hip
      PROPERTIES COMPILE_OPTIONS "${MLA_ATTENTION_FLAGS}")
    add_library(mla_gpu OBJECT ${kernels})
    mla_configure(mla_gpu)
    mla_use_platform(mla_gpu ${platform})
    list(APPEND objects mla_gpu)
  endif()
  if(MLA_HOPPER)
    mla_add_hopper(mla)
    list(APPEND objects mla_hopper)
  endif()
  mla_link_library(mla ${platform} ${objects})

  mla_gather_objects(mla_static STATIC ${objects})
  set_target_properties(mla_static PROPERTIES OUTPUT_NAME mla EXPORT_NAME static)
  target_link_libraries(mla_static INTERFACE ${MLA_GPU_LIBRARY} ${MLA_SYSTEM_LIBRARIES})
endfunction()
