// mla.hpp.
#include <gtest/gtest.h>

#include <mla/mla.hpp>

namespace mla::test {
namespace {

TEST(Cpp, AFailureThrowsItsStatusAndMessage) {
  const Context context;
  try {
    context.decode(MLA_ATTENTION_ARGS_INIT);
    FAIL() << "it decoded";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), MLA_ERROR_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "cache is NULL", error.what());
  }
  EXPECT_THROW(context.kernel_info(mla_kernel_count()), Error);
}

// Also in a build that leaves them out.
TEST(Cpp, ReachesTheOtherOperators) {
  const Context context;
  const auto expect_failure_of = [](const std::string& function, const auto& call) {
    EXPECT_THROW(call(), Error);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, function + ": ", mla_last_error());
  };
  expect_failure_of("mla_topk", [&] { context.topk({}); });
  expect_failure_of("mla_select_query", [&] { context.select_query({}); });
  expect_failure_of("mla_select", [&] { context.select({}); });
  expect_failure_of("mla_vsa_query", [&] { context.vsa_query({}); });
  expect_failure_of("mla_vsa", [&] { context.vsa({}); });
  expect_failure_of("mla_scan_query", [&] { context.scan_query({}); });
  expect_failure_of("mla_prefill_backward_query", [&] { context.prefill_backward_query({}); });
  expect_failure_of("mla_prefill_backward", [&] { context.prefill_backward({}); });
  expect_failure_of("mla_vsa_backward_query", [&] { context.vsa_backward_query({}); });
  expect_failure_of("mla_vsa_backward", [&] { context.vsa_backward({}); });
  expect_failure_of("mla_scan_backward_query", [&] { context.scan_backward_query({}); });
  expect_failure_of("mla_scan_backward", [&] { context.scan_backward({}); });
  expect_failure_of("mla_scan", [&] { context.scan({}); });
}

TEST(Cpp, ABufferKeepsItsContext) {
  const Buffer buffer = Context().allocate(sizeof(int));
  mla_context* context = buffer.get_deleter().context.get();
  const int given = 7;
  int found = 0;
  check(mla_copy(context, buffer.get(), &given, sizeof given, nullptr));
  check(mla_copy(context, &found, buffer.get(), sizeof found, nullptr));
  EXPECT_EQ(found, given);
}

TEST(Cpp, CopiesShareAContext) {
  const Context context;
  const std::vector<Context> copies(2, context);
  EXPECT_EQ(copies[1].get(), context.get());
  const Stream stream = context.create_stream();
  copies[0].synchronize(stream.get());
  EXPECT_EQ(copies[0].faults(), 0);
  EXPECT_GT(device_count(context.device_info().backend), 0);
}

}  // namespace
}  // namespace mla::test
