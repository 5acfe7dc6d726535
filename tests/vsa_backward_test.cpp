// mla_vsa_backward.
#include "tests/backward_tester.hpp"

namespace mla::test {
namespace {

class VsaBackwardTest : public OperatorTest<harness::VsaBackwardCall> {
 protected:
  void check_gradients(const harness::VsaShape& shape, int sampling = 1) const {
    harness::VsaCase host(shape);
    harness::OnDevice forward(client(), host);
    forward.run();
    forward.download_results(host);
    harness::VsaGradients gradients(host, shape.layout, sampling);
    run_backward(client(), gradients, forward.args);
    EXPECT_EQ(client().take_faults(), 0U);
    expect_right_gradients(gradients, host.args);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, VsaBackwardTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_VSA_BACKWARD)), name_of);

TEST_P(VsaBackwardTest, WithAndWithoutAGate) {
  check_gradients({.heads = 2, .d = 32, .q_len = 70, .kv_len = 200, .topk = 1});
  check_gradients({.d = 77,
                   .q_len = 20,
                   .kv_len = 130,
                   .topk = 2,
                   .gate = false,
                   .layout = Layout::kMisaligned});
}

// The tokens that are not valid are poison.
TEST_P(VsaBackwardTest, BlocksThatAreShortOrEmpty) {
  for (const int block_tokens : {64, 128})
    check_gradients({.batch = 2,
                     .d = 16,
                     .q_len = 200,
                     .kv_len = 300,
                     .topk = 1,
                     .sizes = harness::VsaShape::kByRequest,
                     .block_tokens = block_tokens});
}

// Their coarse attention takes two chunks.
TEST_P(VsaBackwardTest, ManyHeads) {
  if (is_simulated()) GTEST_SKIP() << "too slow in the simulator";
  check_gradients({.batch = 3, .heads = 5400, .d = 64, .q_len = 2, .kv_len = 3}, 97);
}

TEST_P(VsaBackwardTest, BadArguments) {
  const harness::VsaCase host({.d = 8, .q_len = 64, .gate = false});
  const harness::OnDevice forward(client(), host);
  harness::VsaGradients gradients(host, Layout::kPacked);
  gradients.args.forward = &forward.args;
  EXPECT_REFUSED(gradients, "mla_vsa_backward: d_k is NULL", call.args.d_k = nullptr);
  EXPECT_REFUSED(gradients, "when forward->gate is", call.args.d_gate = call.args.d_q);
  EXPECT_REFUSED(gradients, "(see mla_vsa_backward_query)",
                 call.resize_workspace(call.workspace.size() - 1));
}

}  // namespace
}  // namespace mla::test
