# A second libmla whose HIP back end runs on the wave simulator, and the tests and the program
# linked against it. Like the tests, it needs no GPU toolkit.

option(MLA_SIM_SANITIZE "Run the simulator under AddressSanitizer and UBSan" ON)
if(MLA_SIM_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(${sanitize})
endif()

# Instrumenting fmt in every file would take minutes.
set(MLA_FMT fmt::fmt)

# The machine is not what is under test, and is several times faster without instrumentation.
add_library(mla_sim_runtime SHARED
  fiber.cpp instructions.cpp runtime.cpp wave.cpp ${mla_SOURCE_DIR}/src/reference/numbers.cpp)
mla_configure(mla_sim_runtime)
target_compile_options(mla_sim_runtime PRIVATE -O3)
target_include_directories(mla_sim_runtime PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

# Kernels read shared memory through several types, which GPU compilers allow.
add_compile_options(${sanitize} -g1 -O1 -fno-strict-aliasing)
set(MLA_HOPPER OFF)
set(MLA_GPU_COMPILER "none: the wave simulator")
set(MLA_ARCHITECTURES simulated-cdna)
mla_add_library(mla_sim sim)
mla_add_harness(mla_sim_harness mla_sim sim)
mla_add_program(mla_sim_program mla_sim_harness)
set_target_properties(mla_sim_program PROPERTIES OUTPUT_NAME mla_sim)

# The CPU's long invariance tests run in mla_tests. Under the sanitizers they would take minutes.
mla_add_tests(mla_sim_tests mla_sim_harness mla_sim_program sim. -*/InvarianceTest.*/cpu_*
  simulator_test.cpp)
mla_use_platform(mla_sim_tests sim)
target_compile_definitions(mla_sim_tests PRIVATE MLA_SIM_SANITIZED=$<BOOL:${MLA_SIM_SANITIZE}>)
