// The benchmark's method. docs/performance.md gives the reasons.
#pragma once

#include "src/harness/accuracy.hpp"
#include "src/harness/generate.hpp"

namespace mla::cli {

struct Timing {
  const char* kernel = "";
  harness::Accuracy accuracy;
  double seconds = 0;  // of one decode call; counts only if the accuracy passed
  double plan_seconds = 0;
};

Timing time_decode(const harness::Client& client, const harness::Shape& shape, const char* kernel);

}  // namespace mla::cli
