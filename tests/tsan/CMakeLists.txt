# The CPU back end under ThreadSanitizer, for the tests in which threads share a context.

set(MLA_FMT fmt::fmt)
set(MLA_HOPPER OFF)
add_compile_options(-g1 -O1 -fsanitize=thread)
add_link_options(-fsanitize=thread)

mla_add_host_objects(mla_tsan_host none)
mla_link_library(mla_tsan none ${mla_tsan_host_OBJECTS})
mla_add_harness(mla_tsan_harness mla_tsan none)
mla_add_tests(mla_tsan_tests mla_tsan_harness mla_program)

# GCC's runtime cannot start where addresses are randomized widely.
add_test(NAME tsan.ThreadsShareAContext COMMAND sh -c
  "if setarch -R true; then exec setarch -R \"$@\"; else exec \"$@\"; fi" sh
  $<TARGET_FILE:mla_tsan_tests> --gtest_filter=*Thread*/cpu:*Thread*/cpu_portable:Status.*)
