# A libmla for each AMD target, whose HIP back end runs on the wave simulator, and the tests and the
# program linked against the first. Like the tests, it needs no GPU toolkit.

set(MLA_SIM_TARGETS "" CACHE STRING "The AMD targets to simulate; MLA_FULL_TESTS sets the default")
if(NOT MLA_SIM_TARGETS)
  set(MLA_SIM_TARGETS gfx942 gfx1100)
  if(MLA_FULL_TESTS)
    list(APPEND MLA_SIM_TARGETS gfx90a gfx950 gfx1201 gfx906)
  endif()
endif()
if(MLA_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(${sanitize})
endif()
# So that LD_LIBRARY_PATH can choose another target's library.
add_link_options(LINKER:--enable-new-dtags)

# Instrumenting fmt in every file would take minutes.
set(MLA_FMT fmt::fmt)

# The machine is not what is under test, and is several times faster without instrumentation.
add_library(mla_sim_runtime SHARED access.cpp banks.cpp fiber.cpp instructions.cpp runtime.cpp
  target.cpp wave.cpp ${mla_SOURCE_DIR}/src/reference/numbers.cpp)
mla_configure(mla_sim_runtime)
target_compile_options(mla_sim_runtime PRIVATE -O3 -fno-semantic-interposition)
target_link_options(mla_sim_runtime PRIVATE LINKER:-Bsymbolic)
target_include_directories(mla_sim_runtime PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

# Kernels read shared memory through several types, which GPU compilers allow.
add_compile_options(-g1 -O1 -fno-strict-aliasing)
list(GET MLA_SIM_TARGETS 0 first_target)

# Portable GPU kernels, with the macros that AMD's compiler has for a target. lds.hpp explains the
# instrumentation.
function(mla_add_sim_kernels name target)
  list(TRANSFORM ARGN PREPEND ${mla_SOURCE_DIR}/ OUTPUT_VARIABLE sources)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  add_library(${name} OBJECT ${sources})
  mla_configure(${name})
  mla_use_platform(${name} sim)
  string(REGEX REPLACE "^gfx(.+)..$" "\\1" family ${target})
  target_compile_definitions(${name} PRIVATE __${target}__ __GFX${family}__ MLA_SIMULATED="${target}")
  target_compile_options(${name} PRIVATE -fsanitize=thread -fno-plt -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:--param=tsan-instrument-func-entry-exit=0>)
  if(MLA_SANITIZE AND target STREQUAL first_target)
    target_compile_options(${name} PRIVATE -fsanitize=undefined -fno-sanitize-recover=all)
  endif()
endfunction()

foreach(target IN LISTS MLA_SIM_TARGETS)
  string(REGEX REPLACE "^gfx9..$" "wave64" wave ${target})
  string(REGEX REPLACE "^gfx.*" "wave32" wave ${wave})
  if(NOT TARGET mla_sim_${wave})
    mla_add_sim_kernels(mla_sim_${wave} ${target} ${MLA_WAVE_KERNELS})
  endif()
  mla_add_sim_kernels(mla_sim_${target}_matrix ${target} ${MLA_MATRIX_KERNELS} tests/sim/compiled_for.cpp)
  set(${target}_kernels mla_sim_${wave} mla_sim_${target}_matrix)
endforeach()

add_compile_options(${sanitize})
set(MLA_HOPPER OFF)
set(MLA_GPU_COMPILER "none: the wave simulator")
set(MLA_ARCHITECTURES ${MLA_SIM_TARGETS})
mla_add_host_objects(mla_sim_host sim)
foreach(target IN LISTS MLA_SIM_TARGETS)
  mla_link_library(mla_sim_${target} sim ${mla_sim_host_OBJECTS} ${${target}_kernels})
  set_target_properties(mla_sim_${target} PROPERTIES OUTPUT_NAME mla_sim LIBRARY_OUTPUT_DIRECTORY ${target})
endforeach()

mla_add_harness(mla_sim_harness mla_sim_${first_target} sim)
mla_add_program(mla_sim_program mla_sim_harness)
set_target_properties(mla_sim_program PROPERTIES OUTPUT_NAME mla_sim)

mla_add_tests(mla_sim_tests mla_sim_harness mla_sim_program simulator_test.cpp instructions_test.cpp)
mla_use_platform(mla_sim_tests sim)
target_compile_definitions(mla_sim_tests PRIVATE MLA_SIM_SANITIZED=$<BOOL:${MLA_SANITIZE}>)

# The first target also takes the CPU back end through the sanitizers.
set(on_gpu */hip_*:*/gpu:*/Auto:Simulat*)
if(MLA_FULL_TESTS)
  set(filter -*/InvarianceTest.*/cpu_*)
  set(other_targets_filter ${on_gpu})
else()
  # The simulator's own tests take every form of the attention kernel through a long call.
  set(filter ${on_gpu}:*RandomTest.*/cpu-*InvarianceTest.*:*LimitsTest.*)
  set(other_targets_filter Simulat*:*RandomTest.*/gpu)
endif()
foreach(target IN LISTS MLA_SIM_TARGETS)
  add_dependencies(mla_sim_tests mla_sim_${target})
  mla_discover_tests(mla_sim_tests mla_sim_program sim.${target}. ${filter}
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/${target})
  set(filter ${other_targets_filter})
endforeach()
