find_package(GTest REQUIRED)
include(GoogleTest)

option(MLA_FULL_TESTS "Also run the exhaustive combinations, on every simulated target" OFF)

# The tests spend their time in the library and the harness, and this halves their build.
add_compile_options(-O0)

# These use only the public API, so they run against the real library and the simulator's alike.
add_library(mla_api_tests OBJECT
  activations_test.cpp arguments_test.cpp batching_test.cpp cache_test.cpp context_test.cpp decode_test.cpp
  edges_test.cpp epilogue_test.cpp far_test.cpp faults_test.cpp floats_test.cpp formats_test.cpp hidden_keys_test.cpp
  layout_test.cpp limits_test.cpp list_unions_test.cpp main.cpp masks_test.cpp merge_test.cpp plan_test.cpp pool_test.cpp prefill_test.cpp prepare_test.cpp
  program_test.cpp sparse_test.cpp tester.cpp values.cpp
  random/attention.cpp random/operators.cpp random/prepare.cpp random/random_test.cpp random/rows.cpp
  random/shapes.cpp random/trial.cpp)
mla_configure(mla_api_tests)
if(MLA_SELECT)
  target_sources(mla_api_tests PRIVATE select_test.cpp topk_test.cpp)
endif()
if(MLA_VSA)
  target_sources(mla_api_tests PRIVATE vsa_test.cpp)
endif()
if(MLA_SCAN)
  target_sources(mla_api_tests PRIVATE scan_test.cpp)
endif()
if(MLA_BACKWARD)
  target_sources(mla_api_tests PRIVATE backward_test.cpp)
  if(MLA_VSA)
    target_sources(mla_api_tests PRIVATE vsa_backward_test.cpp)
  endif()
  if(MLA_SCAN)
    target_sources(mla_api_tests PRIVATE scan_backward_test.cpp)
  endif()
endif()
mla_compile_in_batches(mla_api_tests)
target_link_libraries(mla_api_tests PRIVATE GTest::gtest)

function(mla_add_tests name harness program)
  add_executable(${name} $<TARGET_OBJECTS:mla_api_tests> ${ARGN})
  mla_configure(${name})
  target_link_libraries(${name} PRIVATE ${harness} GTest::gtest)
  add_dependencies(${name} ${program})
  set_target_properties(${name} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endfunction()

# More arguments are properties of the tests.
function(mla_discover_tests name program prefix filter)
  gtest_discover_tests(${name} TEST_PREFIX "${prefix}" TEST_FILTER ${filter} NO_PRETTY_VALUES
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 600 ENVIRONMENT MLA_PROGRAM=$<TARGET_FILE:${program}> ${ARGN})
endfunction()

mla_add_tests(mla_tests mla_harness mla_program
  allowance.cpp cpp_test.cpp dispatch_test.cpp exhaustion_test.cpp numbers_test.cpp process_test.cpp
  reference_gradient_test.cpp reference_test.cpp soak_test.cpp ${mla_SOURCE_DIR}/src/runtime/cpu_quota.cpp)
if(MLA_PLATFORM STREQUAL "cuda")
  target_sources(mla_tests PRIVATE cuda_context_test.cpp)
  mla_use_platform(mla_tests cuda)
endif()
mla_compile_in_batches(mla_tests)
mla_discover_tests(mla_tests mla_program "" *)

add_test(NAME Example.Decode COMMAND mla_example_decode)
add_test(NAME Example.DecodeCpp COMMAND mla_example_decode_cpp)
add_test(NAME Example.Serve COMMAND mla_example_serve)
if(MLA_SELECT)
  add_test(NAME Example.Sparse COMMAND mla_example_sparse)
  add_test(NAME Example.Layer COMMAND mla_example_layer)
endif()
add_test(NAME Package.ExportsOnlyTheApi COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${mla_SOURCE_DIR} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:mla>
  -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
add_test(NAME Build.FindsAmdGpus COMMAND ${CMAKE_COMMAND} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/topology
  -P ${CMAKE_CURRENT_SOURCE_DIR}/amd_gpus_test.cmake)

find_program(MLA_PYTHON python3 NO_CACHE)
add_test(NAME Chart.DrawsTheBenchmark COMMAND ${MLA_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/chart_test.py)
add_test(NAME AmdReport.FindsTheMainLoop COMMAND ${MLA_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/amd_report_test.py)
add_test(NAME Abi.KeepsItsPromises COMMAND ${MLA_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/abi/check_test.py $<TARGET_FILE:mla>)
add_test(NAME Header.IsReadAsTheCompilerReadsIt COMMAND ${MLA_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/header_test.py)
set(need_libclang Abi.KeepsItsPromises Header.IsReadAsTheCompilerReadsIt)
set_tests_properties(${need_libclang} PROPERTIES SKIP_REGULAR_EXPRESSION "No module named .?.clang")
if(NOT MLA_PYTHON)
  set_tests_properties(Chart.DrawsTheBenchmark AmdReport.FindsTheMainLoop ${need_libclang} PROPERTIES DISABLED ON)
endif()

option(MLA_SANITIZE "Also test under AddressSanitizer, UBSan and ThreadSanitizer" ON)
option(MLA_FUZZ "Build the fuzzers, which need clang" OFF)
if(MLA_SANITIZE)
  add_subdirectory(tsan)
endif()
if(MLA_FUZZ)
  add_subdirectory(fuzz)
endif()
add_subdirectory(sim)
