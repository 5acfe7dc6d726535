// mla_scan_backward.
#include "tests/backward_tester.hpp"

namespace mla::test {
namespace {

class ScanBackwardTest : public OperatorTest<harness::ScanBackwardCall> {
 protected:
  void check_gradients(const harness::ScanShape& shape) const {
    const harness::ScanCase host(shape);
    harness::OnDevice forward(client(), host);
    forward.run();
    harness::ScanGradients gradients(host, shape.layout);
    run_backward(client(), gradients, forward.args);
    EXPECT_EQ(client().take_faults(), 0U);
    expect_right_gradients(gradients, host.args);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, ScanBackwardTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_SCAN_BACKWARD)), name_of);

TEST_P(ScanBackwardTest, EveryFormatWithAGate) {
  for (const mla_format format : {MLA_FORMAT_FP32, MLA_FORMAT_BF16, MLA_FORMAT_FP16})
    check_gradients({.batch = 2,
                     .channels = 6,
                     .steps = 44,
                     .groups = 2,
                     .format = format,
                     .layout = Layout::kMisaligned,
                     .gate = true});
}

TEST_P(ScanBackwardTest, AnyNumberOfStepsAndStates) {
  for (const int steps : {1, 15, 16, 17, 700})
    check_gradients({.channels = 3, .steps = steps, .states = 5});
  check_gradients({.channels = 2, .steps = 20, .states = 256});
}

TEST_P(ScanBackwardTest, SharedDeltasAndNoOptionalPart) {
  check_gradients({.batch = 2, .channels = 12, .steps = 20, .groups = 3, .delta_channels = 2});
  check_gradients({.batch = 2, .channels = 5, .steps = 40, .bare = true});
}

TEST_P(ScanBackwardTest, AsAServerCallsTheScan) {
  check_gradients({.channels = 6,
                   .groups = 2,
                   .format = MLA_FORMAT_BF16,
                   .out_format = MLA_FORMAT_FP32,
                   .gate = true,
                   .channels_last = true,
                   .lengths = {17, 0, 1, 30, 15, 33},
                   .pool = true,
                   .state_format = MLA_FORMAT_BF16});
}

// On a GPU, groups of 16 channels or more take another kernel. These fill its blocks or do not.
TEST_P(ScanBackwardTest, ManyChannelsInAGroup) {
  check_gradients(
      {.batch = 2, .channels = 64, .steps = 40, .format = MLA_FORMAT_BF16, .gate = true});
  for (const bool gate : {false, true})
    check_gradients({.channels = 64, .steps = 32, .gate = gate});
  check_gradients({.channels = 70, .steps = 9, .states = 1, .groups = 2, .bare = true});
  check_gradients({.channels = 16,
                   .steps = is_simulated() ? 17 : 700,
                   .states = 6,
                   .layout = Layout::kMisaligned});
  check_gradients({.channels = 20,
                   .format = MLA_FORMAT_FP16,
                   .out_format = MLA_FORMAT_FP32,
                   .gate = true,
                   .channels_last = true,
                   .lengths = {17, 0, 1, 30, 8},
                   .pool = true,
                   .state_format = MLA_FORMAT_BF16});
}

TEST_P(ScanBackwardTest, BadArguments) {
  const harness::ScanCase host({.channels = 2, .steps = 5});
  harness::OnDevice forward(client(), host);
  harness::ScanGradients gradients(host, Layout::kPacked);
  gradients.args.forward = &forward.args;
  EXPECT_REFUSED(gradients, "mla_scan_backward: d_b is NULL", call.args.d_b = nullptr);
  EXPECT_REFUSED(gradients, "the same as d_out", call.args.d_out = call.args.d_u);
  EXPECT_REFUSED(gradients, "when forward->z is", call.args.d_z = call.args.d_u);
  EXPECT_REFUSED(gradients, "(see mla_scan_backward_query)",
                 call.resize_workspace(call.workspace.size() - 1));
  forward.args.initial_state = forward.args.final_state;
  EXPECT_REFUSED(gradients, "the same as its initial state", call.args.reserved = 0);
}

}  // namespace
}  // namespace mla::test
