// Running a backward case on a device, and checking its gradients.
#pragma once

#include "src/harness/gradient_case.hpp"
#include "tests/operator_tester.hpp"

namespace mla::test {

// Leaves the gradients in `gradients`. The inputs must stay as they are.
template <class Call, class Forward>
void run_backward(const harness::Client& client, harness::OnHost<Call>& gradients,
                  const Forward& on_device) {
  gradients.args.forward = &on_device;
  harness::OnDevice<Call> device(client, gradients);
  gradients.args.forward = nullptr;
  device.run();
  device.download_results(gradients);
  EXPECT_TRUE(device.holds(gradients));
}

template <class Call, class Forward>
void expect_right_gradients(const harness::OnHost<Call>& gradients, const Forward& on_host) {
  const harness::Accuracy accuracy = harness::measure(gradients.expected(on_host));
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
}

}  // namespace mla::test
