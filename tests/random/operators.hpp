// Running a random case of an operator beside attention.
#pragma once

#include "src/harness/operator_case.hpp"
#include "tests/random/trial.hpp"

namespace mla::test {

template <class Case, class Field>
std::span<int32_t> numbers_of(Case& host, Field*& field) {
  return field != nullptr ? host.template view<int32_t>(field) : std::span<int32_t>();
}

// Leaves the results in `host`, whose own must be as they were made. False if it is declined.
template <class Call>
bool run_on_device(Trial& trial, harness::OnHost<Call>& host, mla_status queried) {
  if (queried == MLA_ERROR_UNSUPPORTED) return false;
  harness::OnDevice<Call> device(trial.client, host);
  trial.scramble(device.workspace);
  device.run();
  device.download_results(host);
  EXPECT_TRUE(device.holds(host));
  return true;
}

}  // namespace mla::test
