// The benchmark's method. docs/performance.md gives the reasons.
#pragma once

#include "src/cli/workloads.hpp"
#include "src/harness/accuracy.hpp"

namespace mla::cli {

struct Timing {
  const char* kernel = "";
  harness::Accuracy accuracy;
  double seconds = 0;  // of one call; counts only if the accuracy passed
  double plan_seconds = 0;
};

Timing time_workload(const harness::Client& client, const Workload& workload, const char* kernel);

}  // namespace mla::cli
