// The accuracy limits, and measuring a case's results against them.
#pragma once

#include <climits>
#include <functional>
#include <string>

#include "src/harness/case.hpp"
#include "src/reference/attention.hpp"

namespace mla::harness {

// A NaN, or anything but zeros and -inf for a row that sees no key, is an infinite error.
struct Accuracy {
  double out_error = 0;  // ||out - expected|| / ||expected||, in the worst request
  double out_limit = 0;
  int worst_request = 0;
  double lse_error = 0;  // the largest difference, in max logits too
  bool lse_passed = true;

  bool passed() const { return out_error <= out_limit && lse_passed; }
  std::string describe() const;
};

using Expected = std::function<reference::Result(reference::Query)>;

// Compares the results that a case holds with `expected`, which is called from several threads.
// A request with more than `max_rows` rows has that many compared, evenly spread, and the others
// only checked for being finite.
Accuracy measure(HostCase& results, const Expected& expected, int max_rows = INT_MAX);

// The same against the float64 reference.
Accuracy measure(HostCase& results, int max_rows = INT_MAX);

}  // namespace mla::harness
