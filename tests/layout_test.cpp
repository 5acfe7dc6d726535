// Where the data lies: pages, tables, strides and split buffers.
#include "tests/tester.hpp"

namespace mla::test {
namespace {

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

// Every other page is then 8-byte aligned.
TEST_P(KernelTest, PackedFp8Of584PagesOfOddSize) {
  const Shape dense{
      .kv_lens = {300, 20}, .d_qk = 512, .page_size = 1, .format = MLA_FORMAT_FP8_584};
  Shape sparse = dense;
  sparse.heads = 64;
  sparse.page_size = 3;
  sparse.topk = 200;
  check_accepted({dense, sparse});
}

// A GPU copies such queries for its tuned kernels, if the workspace was sized with them in view.
TEST_P(AnyKernelTest, OnlyTheQueriesAreMisaligned) {
  for (RandomCase& host : forms({.kv_lens = {150, 20}, .q_lens = {3, 2}, .heads = 5})) {
    DeviceCase device(client(), host, kernel());
    const harness::Buffer shifted(client(), host.bytes(Array::kQ).size() + 2);
    shifted.write(host.bytes(Array::kQ), 2);
    device.args.q = shifted.data() + 2;
    const auto attend_and_check = [&] {
      device.poison_results();
      device.plan();
      device.attend();
      device.download_results(host);
      expect_accurate(host);
    };
    device.args.kernel = nullptr;
    attend_and_check();

    device.args.kernel = kernel();
    mla_call_info info = MLA_CALL_INFO_INIT;
    ASSERT_EQ(device.query(client(), device.args, info), MLA_OK);
    const harness::Buffer workspace(client(), info.workspace_bytes);
    device.args.workspace = workspace.data();
    device.args.workspace_bytes = workspace.size();
    attend_and_check();
  }
}

TEST_P(KernelTest, RequestsSharePages) {
  RandomCase host(fitted({.kv_lens = {200, 150}}));
  for (const int index : {0, 1}) host.page_entry(1, index) = host.page_entry(0, index);
  check(host);
}

}  // namespace
}  // namespace mla::test
