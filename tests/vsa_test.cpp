// mla_vsa, over each attention kernel that can be its sparse step.
#include "src/harness/replay.hpp"
#include "src/harness/vsa_case.hpp"
#include "tests/operator_tester.hpp"

namespace mla::test {
namespace {

using harness::VsaCase;
using harness::VsaShape;

class VsaTest : public OperatorTest<harness::VsaCall> {
 protected:
  void check_case(VsaCase& host, uint32_t expected_faults = 0, int max_rows = INT_MAX) const {
    host.args.kernel = kernel();
    mla_call_info info = MLA_CALL_INFO_INIT;
    if (mla_vsa_query(client().context(), &host.args, &info) == MLA_ERROR_UNSUPPORTED)
      GTEST_SKIP() << mla_last_error();
    EXPECT_STREQ(info.kernel, kernel());
    run(host, expected_faults);
    const harness::Accuracy accuracy = host.measure(max_rows);
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
    const mla_vsa_args& a = host.args;
    EXPECT_EQ(std::ranges::count_if(host.view<uint16_t>(host.args.out),
                                    [](uint16_t bits) { return bits != 0xffff; }),
              int64_t{a.batch} * a.q_len * a.heads * a.d);
  }

  void check_shape(const VsaShape& shape, int max_rows = INT_MAX) const {
    VsaCase host(shape);
    check_case(host, 0, max_rows);
  }
};

std::vector<mla_kernel_info> sparse_steps() {
  std::vector<mla_kernel_info> kernels = kernels_of(MLA_OPERATOR_ATTENTION);
  std::erase_if(kernels, [](const mla_kernel_info& kernel) {
    const std::string_view name = kernel.name;
    return name != "hopper_prefill" && name != "hip_mma" && name != "cpu_avx2" &&
           name != "cpu_portable";
  });
  return kernels;
}

INSTANTIATE_TEST_SUITE_P(Table, VsaTest, testing::ValuesIn(sparse_steps()), name_of);

TEST_P(VsaTest, BothWidthsWithAndWithoutAGate) {
  check_shape({.heads = 2, .d = 128, .q_len = 128, .kv_len = 320, .topk = 2});
  check_shape({.batch = 2, .d = 64, .q_len = 192, .topk = 1, .gate = false});
}

TEST_P(VsaTest, Fp16) {
  check_shape({.d = 64, .q_len = 192, .topk = 2, .format = MLA_FORMAT_FP16});
}

TEST_P(VsaTest, BlocksThatAreShortOrEmpty) {
  check_shape(
      {.batch = 2, .d = 64, .q_len = 330, .kv_len = 700, .topk = 2, .sizes = VsaShape::kShared});
  check_shape(
      {.batch = 3, .d = 64, .q_len = 130, .kv_len = 250, .topk = 5, .sizes = VsaShape::kByRequest});
}

TEST_P(VsaTest, LargeBlocks) {
  check_shape({.heads = 2, .d = 64, .q_len = 200, .kv_len = 400, .topk = 2, .block_tokens = 128});
  check_shape({.batch = 2,
               .d = 64,
               .q_len = 270,
               .kv_len = 900,
               .sizes = VsaShape::kByRequest,
               .block_tokens = 256});
}

TEST_P(VsaTest, NoKeysAtAllGiveZeros) {
  VsaCase host({.d = 64, .q_len = 128, .sizes = VsaShape::kShared});
  std::fill_n(writable(host.args.kv_sizes), 2, 0);
  check_case(host);
  EXPECT_EQ(std::ranges::count(host.view<int32_t>(host.args.blocks), -1), 2);
}

TEST_P(VsaTest, Layouts) {
  for (const Layout layout : {Layout::kPadded, Layout::kHeadMajor})
    check_shape({.batch = 2, .heads = 2, .d = 64, .q_len = 70, .kv_len = 130, .layout = layout});
}

TEST_P(VsaTest, OddWidths) {
  check_shape(
      {.heads = 2, .d = 77, .q_len = 70, .kv_len = 200, .topk = 2, .layout = Layout::kMisaligned});
  check_shape({.d = 8, .q_len = 1, .kv_len = 65});
}

// More blocks than a tile of the coarse attention has.
TEST_P(VsaTest, ManyBlocks) {
  if (is_simulated()) {
    check_shape({.d = 8, .q_len = 10, .kv_len = 4500, .topk = 3});
    return;
  }
  check_shape({.heads = 2, .d = 128, .q_len = 8400, .topk = 9, .sizes = VsaShape::kShared}, 300);
}

// Their coarse attention takes two chunks.
TEST_P(VsaTest, ManyHeads) {
  if (is_simulated()) GTEST_SKIP() << "too slow in the simulator";
  check_shape({.batch = 3, .heads = 5400, .d = 64, .q_len = 2, .kv_len = 3});
}

TEST_P(VsaTest, AGraphGivesTheSameBitsWithoutTheBlocks) {
  VsaCase host({.d = 64, .q_len = 192, .topk = 2});
  check_case(host);
  const std::span out = host.view<uint16_t>(host.args.out);
  const std::vector expected(out.begin(), out.end());
  std::ranges::fill(out, 0);
  Device device(client(), host);
  device.args.blocks = nullptr;
  harness::record(client(), [&] { device.run(); })();
  device.download_results(host);
  EXPECT_TRUE(std::ranges::equal(out, expected));
}

TEST_P(VsaTest, BadSizesAreCutAndFlagged) {
  for (const bool of_queries : {false, true}) {
    VsaCase host({.d = 64, .q_len = 192, .topk = 2});
    const std::span sizes = host.allocate(of_queries ? host.args.q_sizes : host.args.kv_sizes, 3);
    std::ranges::copy(std::array{INT32_MIN, INT32_MAX, 9}, sizes.begin());
    check_case(host, MLA_FAULT_KV_LENGTH);
  }
}

TEST_P(VsaTest, BadArguments) {
  VsaCase host({.batch = 2, .d = 64, .q_len = 128, .sizes = VsaShape::kShared});
  EXPECT_REFUSED(host, "mla_vsa: d is 129; it must be 1 to 128", call.args.d = 129);
  EXPECT_REFUSED(host, "block_tokens is 32; it must be 64, 128 or 256",
                 call.args.block_tokens = 32);
  EXPECT_REFUSED(host, "topk is 0", call.args.topk = 0);
  EXPECT_REFUSED(host, "q_len is 0", call.args.q_len = 0);
  EXPECT_REFUSED(host, "format is 3", call.args.format = MLA_FORMAT_E4M3);
  EXPECT_REFUSED(host, "softmax_scale is -1", call.args.softmax_scale = -1);
  EXPECT_REFUSED(host, "v is NULL", call.args.v = nullptr);
  EXPECT_REFUSED(host, "the same as gate", call.args.gate = call.args.out);
  EXPECT_REFUSED(host, "out_strides.token is 8", call.args.out_strides.token = 8);
  EXPECT_REFUSED(host, "kv_sizes_stride is 1", call.args.kv_sizes_stride = 1);
  EXPECT_REFUSED(host, "(see mla_vsa_query)", call.resize_workspace(call.workspace.size() - 1));
}

}  // namespace
}  // namespace mla::test
