// Where the data lies: pages, tables, strides and split buffers.
#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST_P(KernelTest, AnyPageSizeGivesTheSameBits) {
  Shape shape{.kv_lens = {333, 13, 64}};
  RandomCase standard(fitted(shape));
  check(standard);
  for (const int page_size : {1, 2, 4, 7, 8, 16, 48, 100, 256}) {
    SCOPED_TRACE(page_size);
    shape.page_size = page_size;
    RandomCase host(fitted(shape));
    check(host);
    EXPECT_TRUE(host.bytes(Array::kOut) == standard.bytes(Array::kOut));
  }
}

TEST_P(KernelTest, SmallPagesWithManyHeads) {
  for (const int page_size : {1, 24})
    check({.kv_lens = {290}, .heads = 128, .page_size = page_size});
}

TEST_P(KernelTest, CsrPageTable) {
  for (const int page_size : {1, 64})
    check({.kv_lens = {130, 0, 64, 7}, .page_size = page_size, .csr = true});
}

TEST_P(KernelTest, SplitQueriesAndCache) {
  check({.kv_lens = {200, 17}, .split_q = true});
  check({.kv_lens = {200, 17}, .split_cache = true});
  check({.kv_lens = {140}, .heads = 128, .split_q = true, .split_cache = true});
  check({.kv_lens = {140}, .page_size = 3, .split_q = true, .split_cache = true});
  // Here the RoPE part is inside the value.
  check({.kv_lens = {140}, .d_qk = 512, .d_rope = 64, .split_q = true, .split_cache = true});
}

TEST_P(KernelTest, OddSplits) {
  check({.kv_lens = {140}, .d_qk = 288, .d_v = 256, .split_q = true, .split_cache = true});
  check({.kv_lens = {140}, .d_rope = 13, .split_q = true, .split_cache = true});
}

TEST_P(KernelTest, Strides) {
  for (const Layout layout : {Layout::kPadded, Layout::kHeadMajor}) {
    for (const bool split : {false, true}) {
      Shape shape{.kv_lens = {150, 20},
                  .q_len = 3,
                  .heads = 12,
                  .kv_heads = 2,
                  .page_size = 16,
                  .causal = true,
                  .split_q = split,
                  .split_cache = split,
                  .layout = layout};
      check(shape);
      shape.q_lens = {2, 3};
      check(shape);
    }
  }
}

TEST_P(KernelTest, MisalignedBuffers) {
  check({.kv_lens = {150, 20}, .q_len = 2, .heads = 5, .layout = Layout::kMisaligned});
  check({.kv_lens = {150},
         .heads = 70,
         .split_q = true,
         .split_cache = true,
         .layout = Layout::kMisaligned});
}

TEST_P(KernelTest, RequestsSharePages) {
  RandomCase host(fitted({.kv_lens = {200, 150}}));
  for (const int index : {0, 1}) host.page_entry(1, index) = host.page_entry(0, index);
  check(host);
}

// Only the pages in use are touched, so host memory stays small.
TEST_P(KernelTest, PagesPastFourGibibytes) {
  constexpr int kPages = 3;
  RandomCase host(fitted({.kv_lens = {kPages * 64 - 3}, .topk = 100}));
  const size_t value_bytes = reference::is_16_bit(host.cache.format) ? 2 : 1;
  const size_t page_bytes = value_bytes * 64 * 576;
  const size_t stride_bytes = (size_t{2} << 30) - page_bytes / 4;  // page 2 straddles 4 GiB
  const size_t bytes = kPages * stride_bytes + page_bytes;
  if (client().device().memory_bytes < bytes + (size_t{1} << 30))
    GTEST_SKIP() << "needs 7 GiB of device memory";
  DeviceCase device(client(), host, kernel());
  const harness::Buffer spread(client(), bytes);
  for (size_t page = 0; page <= kPages; ++page) {
    spread.write(std::span(host.bytes(Array::kCache)).subspan(page * page_bytes, page_bytes),
                 page * stride_bytes);
  }
  device.cache.data = spread.data();
  device.cache.strides.page = static_cast<int64_t>(stride_bytes / value_bytes);
  device.plan();
  device.attend();
  check_results(device, host);

  host.bytes(Array::kIndices).clear();
  device.args.selection = nullptr;
  device.attend();
  check_results(device, host);
}

}  // namespace
}  // namespace mla::test
