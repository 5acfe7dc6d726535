// The tester's part for mla_prepare.
#pragma once

#include "src/harness/prepare_case.hpp"
#include "tests/operator_tester.hpp"

namespace mla::test {

using harness::PrepareCase;
using harness::PrepareShape;
using harness::TransformShape;

inline constexpr std::array kLayouts{Layout::kPacked, Layout::kPadded, Layout::kHeadMajor,
                                     Layout::kMisaligned};

class PrepareTest : public OperatorTest<harness::PrepareCall, BackEndTest> {
 protected:
  static void expect_right(PrepareCase& results) {
    const harness::Accuracy accuracy = results.measure();
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
  }

  void check(PrepareCase& host, uint32_t expected_faults = 0) const {
    run(host, expected_faults);
    expect_right(host);
  }

  void check(const PrepareShape& shape) const {
    PrepareCase host(shape);
    check(host);
  }

  // Also expects that a call for only the first two tokens gives them the same bits.
  void check_with_two_tokens_again(PrepareCase& host) const {
    Device device(client(), host);
    finish(device, host);
    expect_right(host);
    device.args.tokens = 2;
    device.run();
    EXPECT_TRUE(device.holds(host));
  }
};

}  // namespace mla::test
