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

  bool has_lse = true;
  std::string mistake = {};  // anything else that is wrong

  // Keeps the worst.
  void take(double error, int request);

  bool passed() const { return out_error <= out_limit && lse_passed && mistake.empty(); }
  std::string describe() const;
};

// For an output in FP32 or a 16-bit format.
double output_limit(mla_format format);

// ||got - expected|| / ||scale||, over as many values as `got` has. Equal infinities and NaNs
// agree.
double relative_error(std::span<const double> got, std::span<const double> expected,
                      std::span<const double> scale);

inline bool is_poison(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte byte) { return byte == kPoison; });
}

using Expected = std::function<reference::Result(reference::Query)>;

// Compares the results that a case holds with `expected`, which is called from several threads.
// A request with more than `max_rows` rows has that many compared, evenly spread, and the others
// only checked for being finite. The rows that are `spared` are not checked.
Accuracy measure(HostCase& results, const Expected& expected, int max_rows = INT_MAX,
                 const std::function<bool(reference::Query)>& spared = {});

// The same against the float64 reference.
Accuracy measure(HostCase& results, int max_rows = INT_MAX);

// Whether results that started as poison have no more values than the call's rows do.
bool is_only_written_in_rows(HostCase& results);

}  // namespace mla::harness
