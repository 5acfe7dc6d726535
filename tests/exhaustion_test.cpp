// The host has no more memory, or no more threads.
#include <sys/resource.h>

#include "src/harness/scan_case.hpp"
#include "src/harness/select_case.hpp"
#include "src/harness/transfer.hpp"
#include "src/harness/vsa_case.hpp"
#include "tests/allowance.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

template <class Call>
mla_status with_allowance(int allocations, const Call& call) {
  allowance = allocations;
  const mla_status status = call();
  allowance = -1;
  return status;
}

// Fails each allocation in turn, until the call needs no more.
template <class Call>
void expect_each_failure_is_a_status(mla_status at_last, const Call& call) {
  int allocations = 0;
  mla_status status = MLA_OK;
  for (; (status = with_allowance(allocations, call)) == MLA_ERROR_OUT_OF_MEMORY; ++allocations)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "out of host memory", mla_last_error());
  EXPECT_EQ(status, at_last) << mla_last_error();
  EXPECT_GT(allocations, 0);
}

class ExhaustionTest : public BackEndTest {};

INSTANTIATE_TEST_SUITE_P(BackEnds, ExhaustionTest, testing::Bool(), back_end_name);

TEST_P(ExhaustionTest, InCreatingAContext) {
  const mla_context_args args{sizeof args, client().device().backend, 0, 3, nullptr, nullptr};
  mla_context* context = nullptr;
  expect_each_failure_is_a_status(MLA_OK, [&] {
    return context == nullptr ? mla_context_create(&args, &context) : MLA_ERROR_INTERNAL;
  });
  mla_context_destroy(context);
}

TEST_P(ExhaustionTest, InRefusingACall) {
  RandomCase host({.kv_lens = {1}});
  mla_attention_args args = host.bind_host();
  args.kernel = "none of them";
  expect_each_failure_is_a_status(MLA_ERROR_INVALID_ARGUMENT,
                                  [&] { return mla_decode(client().context(), &args, nullptr); });
}

TEST_P(ExhaustionTest, ComputeCallsAllocateNothing) {
  const auto expect_success = [&](const auto& call) {
    EXPECT_EQ(with_allowance(0, call), MLA_OK) << mla_last_error();
  };
  const auto expect_of = [&](auto function, const auto& args) {
    expect_success([&] { return function(client().context(), &args, client().stream()); });
  };
  RandomCase host({.kv_lens = {200, 150}, .groups = {{2, 128}}});
  const DeviceCase device(client(), host);
  const harness::Transfer transfer(client(), host, device);
  expect_of(mla_get_sched_meta, device.args);
  expect_of(mla_decode, device.args);
  expect_of(mla_prefill, device.args);
  expect_of(mla_cache_gather, transfer.gather_args);
  expect_of(mla_cache_append, transfer.append_args);

  const auto expect_of_case = [&]<class Call>(const harness::OnHost<Call>& own) {
    harness::OnDevice<Call> copy(client(), own);
    expect_success([&] { return copy.try_run(); });
    EXPECT_EQ(client().take_faults(), 0);
  };
  const auto has = [&](mla_operator which) { return !usable_kernels(client(), which).empty(); };
  if (has(MLA_OPERATOR_SELECT)) expect_of_case(harness::SelectCase({.kv_lens = {70}, .topk = 4}));
  if (has(MLA_OPERATOR_VSA)) expect_of_case(harness::VsaCase({.q_len = 70}));
  if (has(MLA_OPERATOR_SCAN)) expect_of_case(harness::ScanCase({}));
}

TEST(ExhaustionDeathTest, ThreadsThatCannotStartGiveAStatus) {
  const auto create_in_a_gigabyte = [] {
    const rlimit limit{1 << 30, 1 << 30};
    setrlimit(RLIMIT_AS, &limit);
    const mla_context_args args{sizeof args, MLA_BACKEND_CPU, 0, 1024, nullptr, nullptr};
    mla_context* context = nullptr;
    _exit(mla_context_create(&args, &context));
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(create_in_a_gigabyte(), testing::ExitedWithCode(MLA_ERROR_OUT_OF_MEMORY), "");
}

}  // namespace
}  // namespace mla::test
