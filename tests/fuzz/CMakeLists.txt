# libFuzzer targets, under AddressSanitizer and UBSan. They need clang.

set(MLA_FMT fmt::fmt)
set(MLA_HOPPER OFF)
# Device addresses are only numbers here, and may wrap.
set(sanitize -fsanitize=fuzzer,address,undefined -fno-sanitize=pointer-overflow -fno-sanitize-recover=all)
add_compile_options(-g1 -O1 ${sanitize})
add_link_options(${sanitize})

# The library with kernels that only check what they are given.
mla_add_host_objects(mla_dry_host none)
set_target_properties(${mla_dry_host_OBJECTS} PROPERTIES EXCLUDE_FROM_ALL ON)
get_target_property(sources mla_dry_host SOURCES)
list(FILTER sources INCLUDE REGEX "/src/(api|core|runtime)/[a-z_]+\\.cpp$")
list(FILTER sources EXCLUDE REGEX "kernel_table\\.cpp$")
set_target_properties(mla_dry_host PROPERTIES SOURCES "${sources};dry_kernels.cpp")

function(mla_add_fuzzer name)
  add_executable(mla_fuzz_${name} ${name}.cpp ${ARGN})
  mla_configure(mla_fuzz_${name})
  target_compile_options(mla_fuzz_${name} PRIVATE -Wno-missing-field-initializers)
  target_link_libraries(mla_fuzz_${name} PRIVATE mla_dry_host)
  add_dependencies(mla_fuzzers mla_fuzz_${name})
endfunction()

set(readers cli/case_folder cli/csv cli/options cli/text cli/workloads harness/case harness/client
  reference/attention reference/cache reference/numbers reference/source reference/visibility)
list(TRANSFORM readers REPLACE ".+" "${mla_SOURCE_DIR}/src/\\0.cpp")
add_library(mla_fuzzed_readers OBJECT ${readers} ${mla_BINARY_DIR}/standard_workloads.cpp)
mla_configure(mla_fuzzed_readers)
mla_compile_in_batches(mla_fuzzed_readers)

add_custom_target(mla_fuzzers)
mla_add_fuzzer(arguments)
mla_add_fuzzer(case_folder $<TARGET_OBJECTS:mla_fuzzed_readers>)
mla_add_fuzzer(workloads $<TARGET_OBJECTS:mla_fuzzed_readers>)
