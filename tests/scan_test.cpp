// mla_scan.
#include "src/reference/scan.hpp"

#include <cmath>

#include "src/harness/scan_case.hpp"
#include "tests/operator_tester.hpp"

namespace mla::test {
namespace {

using harness::ScanCase;
using harness::ScanShape;

class ScanTest : public OperatorTest<harness::ScanCall> {
 protected:
  void check_case(ScanCase& host, int max_channels = INT_MAX, uint32_t expected_faults = 0) const {
    run(host, expected_faults);
    const harness::Accuracy accuracy = host.measure(max_channels);
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
    const mla_scan_args& a = host.args;
    const auto written = [](auto words) {
      return std::ranges::count_if(
          words, [](auto word) { return word != static_cast<decltype(word)>(-1); });
    };
    int64_t steps = 0;
    for (int request = 0; request < a.batch; ++request)
      steps += reference::ScanChannel(a, request, 0).steps;
    const bool is_wide = a.format == MLA_FORMAT_FP32 || a.out_format == MLA_FORMAT_FP32;
    EXPECT_EQ(is_wide ? written(host.view<uint32_t>(host.args.out))
                      : written(host.view<uint16_t>(host.args.out)),
              steps * a.channels);
  }

  void check_shape(const ScanShape& shape, int max_channels = INT_MAX) const {
    SCOPED_TRACE(testing::Message() << shape.states << " states, " << shape.steps
                                    << " steps, format " << shape.format);
    ScanCase host(shape);
    check_case(host, max_channels);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, ScanTest, testing::ValuesIn(kernels_of(MLA_OPERATOR_SCAN)),
                         name_of);

TEST_P(ScanTest, EveryFormatAndLayout) {
  for (const mla_format format : {MLA_FORMAT_FP32, MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    for (const Layout layout :
         {Layout::kPacked, Layout::kPadded, Layout::kHeadMajor, Layout::kMisaligned}) {
      for (const mla_format out_format : {0, int{MLA_FORMAT_FP32}})
        check_shape({.batch = 2,
                     .channels = 6,
                     .steps = 44,
                     .groups = 2,
                     .format = format,
                     .out_format = out_format,
                     .layout = layout});
    }
  }
}

TEST_P(ScanTest, AnyNumberOfStates) {
  for (const int states : {1, 4, 5, 16, 17, 33, 64, 65, 129, 256})
    check_shape({.channels = 35, .steps = 37, .states = states});
}

TEST_P(ScanTest, AnyNumberOfSteps) {
  for (const int steps : {1, 3, 4, 31, 32, 33, 64, 257})
    check_shape({.channels = 3, .steps = steps});
}

TEST_P(ScanTest, SharedGroupsAndDeltas) {
  for (const auto& [groups, delta_channels] : {std::pair{1, 1}, {2, 9}, {3, 2}, {72, 72}})
    check_shape({.batch = 2,
                 .channels = 72,
                 .steps = 9,
                 .states = 3,
                 .groups = groups,
                 .delta_channels = delta_channels});
}

TEST_P(ScanTest, WithNoOptionalPart) {
  check_shape({.batch = 2, .channels = 5, .steps = 70, .bare = true});
}

TEST_P(ScanTest, AGateAndChannelsLast) {
  for (const int steps : {1, 45}) {
    check_shape({.batch = 2, .channels = 6, .steps = steps, .gate = true});
    for (const Layout layout : {Layout::kPacked, Layout::kHeadMajor, Layout::kMisaligned})
      check_shape({.batch = 2,
                   .channels = 6,
                   .steps = steps,
                   .groups = 2,
                   .format = MLA_FORMAT_BF16,
                   .layout = layout,
                   .gate = true,
                   .channels_last = true});
  }
}

TEST_P(ScanTest, RaggedRequests) {
  for (const bool channels_last : {false, true})
    check_shape({.channels = 5, .channels_last = channels_last, .lengths = {40, 0, 1, 67, 32, 5}});
}

TEST_P(ScanTest, APoolOfStatesInEveryFormat) {
  for (const mla_format format : {0, int{MLA_FORMAT_BF16}, int{MLA_FORMAT_FP16}}) {
    for (const int steps : {1, 9}) {
      ScanCase host({.batch = 5,
                     .channels = 7,
                     .steps = steps,
                     .layout = Layout::kPadded,
                     .pool = true,
                     .state_format = format});
      check_case(host);
      // Of the seven slots, only those of the four requests that are not padding are written.
      const auto bytes = format != 0 ? host.view<std::byte>(host.args.final_state_16)
                                     : host.view<std::byte>(host.args.final_state);
      const size_t size = bytes.size() / 7;
      for (size_t slot = 0; slot < 7; ++slot)
        EXPECT_EQ(harness::is_poison(bytes.subspan(slot * size, size)), slot < 2 || slot == 3)
            << slot;
    }
  }
}

TEST_P(ScanTest, BadOffsetsAndIndicesLeaveOutTheirRequests) {
  ScanCase host({.channels = 3, .lengths = {9, 8, 7, 6, 5, 4}, .pool = true});
  host.view<int32_t>(host.args.offsets)[2] = 99;
  host.view<int32_t>(host.args.state_indices)[4] = host.args.state_slots;
  check_case(host, INT_MAX, MLA_FAULT_Q_OFFSETS | MLA_FAULT_STATE);
}

TEST_P(ScanTest, Segments) {
  check_shape({.batch = 2, .channels = 3, .steps = 1000, .segments = 7});
  check_shape(
      {.channels = 3, .gate = true, .lengths = {300, 0, 20, 9, 129}, .pool = true, .segments = 64});
}

TEST_P(ScanTest, SegmentsUpdateAStateInPlace) {
  ScanCase host({.channels = 3, .steps = 200, .segments = 4});
  const std::span initial = host.view<float>(host.args.initial_state);
  std::ranges::copy(initial, host.args.final_state);
  Device device(client(), host);
  device.args.initial_state = device.args.final_state;
  finish(device, host);
  EXPECT_TRUE(host.measure().passed());
}

TEST_P(ScanTest, LongSequences) {
  check_shape({.channels = 8, .steps = is_simulated() ? 3000 : 100000});
}

TEST_P(ScanTest, ManyRequests) {
  if (is_simulated()) GTEST_SKIP() << "too slow in the simulator";
  check_shape({.batch = 70000, .channels = 16, .steps = 4, .states = 1, .groups = 16}, 4);
}

// With no decay, one state and b = c = u = 1, a step's output is its dt.
TEST_P(ScanTest, SoftplusIsAccurateEverywhere) {
  ScanCase host({.channels = 400, .states = 1, .bare = true});
  host.args.softplus = 1;
  const std::span deltas = host.view<float>(host.args.delta);
  for (int i = 0; i < 400; ++i) deltas[i] = std::sinh(static_cast<float>(i - 200) / 45);
  for (auto* field : {&host.args.u, &host.args.b, &host.args.c})
    std::ranges::fill(host.view<float>(*field), 1);
  run(host);
  for (int i = 0; i < 400; ++i) {
    const double expected = std::log1p(std::exp(double{deltas[i]}));
    EXPECT_NEAR(host.view<float>(host.args.out)[i], expected, 5e-6 * expected) << deltas[i];
  }
}

TEST_P(ScanTest, ChunksChainExactly) {
  for (const int states : {16, 200}) {
    ScanCase host({.batch = 2,
                   .channels = 5,
                   .steps = 112,
                   .states = states,
                   .format = MLA_FORMAT_BF16,
                   .out_format = MLA_FORMAT_FP32,
                   .layout = Layout::kPadded});
    Device device(client(), host);
    check_case(host);
    const auto whole = host.arrays;

    mla_scan_args& a = device.args;
    for (const int steps : {1, 1, 37, 1, 64, 8}) {
      a.steps = steps;
      device.run();
      a.initial_state = a.final_state;
      for (auto* field : {&a.u, &a.delta, &a.b, &a.c})
        *field = static_cast<const uint16_t*>(*field) + steps;
      a.out = static_cast<float*>(a.out) + steps;
    }
    device.download_results(host);
    for (size_t i = 0; i < whole.size(); ++i)
      EXPECT_TRUE(host.arrays[i].bytes == whole[i].bytes) << i;
  }
}

TEST_P(ScanTest, ANanStaysInItsChannel) {
  ScanCase host({.channels = 3, .steps = 40});
  host.view<float>(host.args.u)[40 + 7] = NAN;
  run(host);
  EXPECT_TRUE(host.measure().passed());
  EXPECT_EQ(
      std::ranges::count_if(host.view<float>(host.args.out), [](float y) { return std::isnan(y); }),
      33);
}

TEST_P(ScanTest, BadArguments) {
  ScanCase host({.batch = 2, .channels = 6, .steps = 5});
  EXPECT_REFUSED(host, "mla_scan: states is 257; it must be 1 to 256", call.args.states = 257);
  EXPECT_REFUSED(host, "steps is 0", call.args.steps = 0);
  EXPECT_REFUSED(host, "groups is 4; it must divide channels, which is 6", call.args.groups = 4);
  EXPECT_REFUSED(host, "delta_channels is -2", call.args.delta_channels = -2);
  EXPECT_REFUSED(host, "softplus is 2", call.args.softplus = 2);
  EXPECT_REFUSED(host, "format is 3", call.args.format = MLA_FORMAT_E4M3);
  EXPECT_REFUSED(host, "out_format is 1", call.args.out_format = MLA_FORMAT_BF16);
  EXPECT_REFUSED(host, "a is NULL", call.args.a = nullptr);
  EXPECT_REFUSED(host, "c is NULL", call.args.c = nullptr);
  EXPECT_REFUSED(host, "the same as u", call.args.u = call.args.out);
  EXPECT_REFUSED(host, "u_strides.group is 5", call.args.u_strides.group = 5);
  EXPECT_REFUSED(host, "out_strides.row is 4; it must be at least 5",
                 call.args.out_strides.row = 4);
  EXPECT_REFUSED(host, "step_strides.u is 5; it must be at least 6", call.args.step_strides.u = 5);
  EXPECT_REFUSED(host, "state_slots is 3", call.args.state_slots = 3);
  EXPECT_REFUSED(host, "state_stride is 95", call.args.state_stride = 95);
  EXPECT_REFUSED(host, "state_format is 1", call.args.state_format = MLA_FORMAT_BF16);
  EXPECT_REFUSED(host, "when its 16-bit form is set", call.args.final_state_16 = call.args.out);

  ScanCase segmented({.steps = 99, .segments = 2});
  EXPECT_REFUSED(segmented, "(see mla_scan_query)",
                 call.resize_workspace(call.workspace.size() - 1));
}

}  // namespace
}  // namespace mla::test
