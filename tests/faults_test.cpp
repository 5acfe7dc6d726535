// Bad values in device arrays. The reference gives the results that mla.h promises for each.
#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST_P(KernelTest, PageIdsOutsideTheCache) {
  for (const int page_size : {64, 8, 5}) {
    RandomCase host(fitted({.kv_lens = {300, 100, 4, 70},
                            .heads = page_size == 8 ? 128 : 16,
                            .page_size = page_size}));
    host.page_entry(0, 0) = -1;
    host.page_entry(0, 2) = static_cast<int32_t>(host.cache.num_pages);
    host.page_entry(1, 1) = INT32_MIN;
    host.page_entry(2, 0) = INT32_MAX;
    check(host, MLA_FAULT_PAGE_ID);
  }
}

TEST_P(KernelTest, LengthsThatAreNegativeOrPastTheTable) {
  for (const int length : {-1, INT32_MIN, 129, INT32_MAX}) {
    for (const bool csr : {false, true}) {
      RandomCase host(
          fitted({.kv_lens = {70, 128, 5}, .q_len = 3, .heads = 4, .causal = true, .csr = csr}));
      host.view<int32_t>(Array::kKvLens)[1] = length;
      check(host, MLA_FAULT_KV_LENGTH);
    }
  }
}

TEST_P(KernelTest, PageOffsetsOutsideTheTable) {
  for (const int offset : {-1, 1000, INT32_MAX}) {
    RandomCase host(fitted({.kv_lens = {70, 128, 5, 66}, .heads = 4, .csr = true}));
    host.view<int32_t>(Array::kPageOffsets)[2] = offset;
    check(host, MLA_FAULT_PAGE_OFFSETS);
  }
}

TEST_P(KernelTest, QueryOffsetsOutsideTheTokens) {
  for (const int offset : {-1, 1000, INT32_MAX}) {
    RandomCase host(fitted({.kv_lens = {70, 128, 5, 66}, .q_lens = {2, 1, 3, 1}, .heads = 4}));
    host.view<int32_t>(Array::kQOffsets)[2] = offset;
    check(host, MLA_FAULT_Q_OFFSETS);
  }
}

TEST_P(KernelTest, FaultsStayUntilCleared) {
  RandomCase host(fitted({.kv_lens = {10, 10}, .heads = 1}));
  const HostCase healthy = host;
  host.page_entry(0, 0) = -1;
  host.view<int32_t>(Array::kKvLens)[1] = -1;
  const DeviceCase faulty(client(), host, kernel());
  const DeviceCase later(client(), healthy, kernel());
  for (const DeviceCase* device : {&faulty, &later}) {
    device->plan();
    device->attend();
  }
  ASSERT_EQ(mla_synchronize(client().context(), client().stream()), MLA_OK);
  uint32_t faults = 0;
  ASSERT_EQ(mla_get_faults(client().context(), &faults), MLA_OK);
  EXPECT_EQ(faults, MLA_FAULT_PAGE_ID | MLA_FAULT_KV_LENGTH);
  ASSERT_EQ(mla_clear_faults(client().context(), MLA_FAULT_PAGE_ID), MLA_OK);
  EXPECT_EQ(client().take_faults(), MLA_FAULT_KV_LENGTH);
  EXPECT_EQ(client().take_faults(), 0);
}

}  // namespace
}  // namespace mla::test
