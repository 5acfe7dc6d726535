// The benchmark's method. docs/performance.md gives the reasons.
#pragma once

#include <deque>

#include "src/cli/workloads.hpp"
#include "src/harness/vsa_case.hpp"

namespace mla::cli {

// What a call's time is judged by.
struct Yardstick {
  const char* what = "";
  double seconds = 0;  // 0 if there is none
};

struct Timing {
  const char* kernel = "";
  harness::Accuracy accuracy;
  double seconds = 0;  // of one call; counts only if the accuracy passed
  double plan_seconds = 0;
  uint64_t workspace_bytes = 0;
  Work work;
  Yardstick yardstick;
};

Timing time_workload(const harness::Client& client, const Workload& workload, const char* kernel);

// Its two parts: for attention, append, gather and the copy, and for the rest.
Timing time_on_cache(const harness::Client& client, const Workload& workload, const char* kernel);
Timing time_operator(const harness::Client& client, const Workload& workload, const char* kernel);

// Copies of an attention call on the device. As the layers of a server's step do, they take turns
// with one plan and one workspace.
using Copies = std::deque<harness::DeviceCase>;
Copies make_copies(const harness::Client& client, const harness::RandomCase& host, int count,
                   const char* kernel);

// The two steps of an attention workload. The first rotates over `count` copies and leaves the
// results in `host`. The second compares those with the reference, and does not use the device.
Timing time_attention(const harness::Client& client, const Workload& workload,
                      harness::RandomCase& host, int count, const char* kernel);
harness::Accuracy check_attention(const Workload& workload, harness::RandomCase& host);

// Replaces the timing of a prefill, whose results are in `host`, by that with V4's epilogue.
void time_epilogue(const harness::Client& client, const harness::Shape& shape,
                   const harness::RandomCase& host, const Copies& copies, Timing& timing);

// Two parts of time_operator().
Timing time_prepare(const harness::Client& client, const harness::PrepareShape& shape);
Timing time_layer(const harness::Client& client, const harness::Shape& given, const char* kernel);

// Times the backward pass of a workload, whose forward call has been timed.
Timing time_backward(const harness::Client& client, const Workload& workload, Timing forward);

harness::VsaShape video_shape_of(const harness::Shape& shape);

// The time of a copy that reads and writes `bytes` in all, over `count` pairs of buffers.
double time_copy(const harness::Client& client, double bytes, int count);

// How many copies of a call's data to rotate over. Fails if too few fit.
int count_copies(const harness::Client& client, double bytes, double bytes_read,
                 bool is_brief = false);

// Lets the library and the machine refuse a shape before gigabytes are filled for it. Returns how
// many copies to rotate over.
int probe_shape(const harness::Client& client, const Workload& workload, const char* kernel);

// The median time of call(i), over bursts in which i counts up. A brief timing has fewer and
// shorter bursts, with no pauses, and rotates over less data.
double time_calls(const harness::Client& client, int copies, const std::function<void(int)>& call,
                  bool is_brief = false);

}  // namespace mla::cli
