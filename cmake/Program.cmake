# The mla program, and the harness that it shares with the tests. Both use only the public API, so
# the same objects also link against the simulator's library.

add_library(mla_harness_objects OBJECT
  src/harness/accuracy.cpp src/harness/case.cpp src/harness/client.cpp src/harness/generate.cpp
  src/harness/generate_keys.cpp src/harness/generate_masks.cpp src/harness/gradient_case.cpp src/harness/operator_case.cpp
  src/harness/prepare_case.cpp src/harness/scan_case.cpp src/harness/select_case.cpp src/harness/transfer.cpp
  src/harness/values.cpp src/harness/vsa_case.cpp
  src/reference/attention.cpp src/reference/cache.cpp src/reference/gradient.cpp src/reference/numbers.cpp
  src/reference/prepare.cpp src/reference/scan.cpp src/reference/select.cpp src/reference/source.cpp
  src/reference/visibility.cpp src/reference/vsa.cpp)
mla_configure(mla_harness_objects)
mla_compile_in_batches(mla_harness_objects)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/cli/workloads.csv)
file(READ src/cli/workloads.csv workloads_csv)
configure_file(src/cli/standard_workloads.cpp.in standard_workloads.cpp @ONLY)
add_library(mla_program_objects OBJECT
  src/cli/attention_timing.cpp src/cli/backward_timing.cpp src/cli/bench.cpp src/cli/case_folder.cpp src/cli/check.cpp
  src/cli/csv.cpp src/cli/demo.cpp src/cli/info.cpp src/cli/layer_timing.cpp src/cli/main.cpp src/cli/operator_timing.cpp
  src/cli/options.cpp src/cli/sweep.cpp src/cli/text.cpp src/cli/timing.cpp src/cli/workloads.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/standard_workloads.cpp)
mla_configure(mla_program_objects)
mla_compile_in_batches(mla_program_objects)
# Its path would make each build's batch differ, to a compiler cache.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/standard_workloads.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

function(mla_add_harness name library platform)
  add_library(${name} STATIC ${mla_SOURCE_DIR}/src/harness/green_context.cpp
    ${mla_SOURCE_DIR}/src/harness/replay.cpp $<TARGET_OBJECTS:mla_harness_objects>)
  mla_configure(${name})
  mla_use_platform(${name} ${platform})
  target_link_libraries(${name} PUBLIC ${library})
endfunction()

function(mla_add_program name harness)
  add_executable(${name} $<TARGET_OBJECTS:mla_program_objects>)
  target_link_libraries(${name} PRIVATE ${harness})
  set_target_properties(${name} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endfunction()
