// The tester's part for the operators other than attention.
#pragma once

#include <functional>

#include "src/harness/operator_case.hpp"
#include "tests/tester.hpp"

namespace mla::test {

// `Base` is BackEndTest for an operator that has no kernels in the table.
template <class Call, class Base = KernelTest>
class OperatorTest : public Base {
 protected:
  using Base::client;
  using Host = harness::OnHost<Call>;
  using Device = harness::OnDevice<Call>;

  // Leaves the results in `host`.
  void run(Host& host, uint32_t expected_faults = 0) const {
    Device device(client(), host);
    finish(device, host, expected_faults);
  }

  void finish(Device& device, Host& host, uint32_t expected_faults = 0) const {
    device.run();
    device.download_results(host);
    EXPECT_EQ(client().take_faults(), expected_faults);
  }

  // The changed call fails, says `message`, and writes nothing.
  void expect_refusal(Host& host, const std::string& message,
                      const std::function<void(Device&)>& change) const {
    const auto before = host.arrays;
    Device device(client(), host);
    change(device);
    EXPECT_EQ(device.try_run(), MLA_ERROR_INVALID_ARGUMENT) << message;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, message, std::string(mla_last_error()));
    device.download_results(host);
    for (size_t i = 0; i < before.size(); ++i) EXPECT_TRUE(host.arrays[i].bytes == before[i].bytes);
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the last argument is a statement
#define EXPECT_REFUSED(host, message, statement) \
  expect_refusal(host, message, [](Device& call) { statement; })
// NOLINTEND(bugprone-macro-parentheses)

// For changing a host case's inputs.
template <class T>
T* writable(const T* pointer) {
  return const_cast<T*>(pointer);
}

}  // namespace mla::test
