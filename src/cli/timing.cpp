#include "src/cli/timing.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <thread>

#include "src/cli/text.hpp"
#include "src/harness/green_context.hpp"
#include "src/harness/replay.hpp"

namespace mla::cli {
namespace {

constexpr double kFewestCopies = 2;
constexpr double kMostCopies = 64;
constexpr double kMostCalls = 2048;

struct Pace {
  size_t bursts;
  double burst_seconds;
  std::chrono::milliseconds pause;
  double rotated_bytes;
};
constexpr Pace kFullPace{7, 10e-3, std::chrono::milliseconds(100), 400e6};
constexpr Pace kBriefPace{3, 0.5e-3, {}, 150e6};

}  // namespace

int count_copies(const harness::Client& client, double bytes, double bytes_read, bool is_brief) {
  const double host =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  const double copies = kFewestCopies + (client.device().backend == MLA_BACKEND_CPU ? 1 : 0);
  if (bytes > host || bytes * copies > static_cast<double>(client.device().memory_bytes)) {
    fail("the shape's data is {:.1f} GB, and {} copies of it do not fit in memory", bytes / 1e9,
         copies);
  }
  const double wanted = std::ceil((is_brief ? kBriefPace : kFullPace).rotated_bytes / bytes_read);
  const double room = static_cast<double>(client.device().memory_bytes) / 2 / bytes;
  return static_cast<int>(std::clamp(std::min(wanted, room), kFewestCopies, kMostCopies));
}

double time_calls(const harness::Client& client, int copies, const std::function<void(int)>& call,
                  bool is_brief) {
  const Pace& pace = is_brief ? kBriefPace : kFullPace;
  const auto record_burst = [&](int calls) {
    harness::Replay burst = harness::record(client, [&call, calls] {
      for (int index = 0; index < calls; ++index) call(index);
    });
    burst();  // a graph's first launch also uploads it
    return burst;
  };
  const double estimate = record_burst(copies)() / copies;
  if (is_brief && estimate > pace.burst_seconds) return estimate;
  const double rounds =
      std::clamp(std::round(pace.burst_seconds / estimate / copies), 1.0, kMostCalls / copies);
  const int calls = static_cast<int>(rounds) * copies;
  const harness::Replay burst = record_burst(calls);
  std::vector<double> times(pace.bursts);
  for (double& time : times) {
    std::this_thread::sleep_for(pace.pause);
    time = burst() / calls;
  }
  std::ranges::sort(times);
  return times[pace.bursts / 2];
}

double time_copy(const harness::Client& client, double bytes, int count) {
  std::deque<harness::Buffer> buffers;
  for (int index = 0; index < 2 * count; ++index)
    buffers.emplace_back(client, static_cast<size_t>(bytes / 2)).fill(harness::kPoison);
  return time_calls(client, count, [&](int index) {
    harness::queue_copy(client, buffers[index % count], buffers[count + index % count]);
  });
}

namespace {

Timing time_on(const harness::Client& client, const Workload& workload, const char* kernel) {
  const bool is_other = workload.operation >= Operation::kSelect;
  Timing timing = (is_other ? time_operator : time_on_cache)(client, workload, kernel);
  if (!is_other) timing.work = {workload.shape, workload.shape.kv_lens, workload.operation};
  if (workload.is_backward) timing = time_backward(client, workload, timing);
  if (const uint32_t faults = client.take_faults(); faults != 0)
    fail("the call raised fault flags {:#x}", faults);
  return timing;
}

}  // namespace

Timing time_workload(const harness::Client& client, const Workload& workload, const char* kernel) {
  if (workload.sms == 0) return time_on(client, workload, kernel);
  if (client.device().backend != MLA_BACKEND_CUDA) fail("sms needs a CUDA device");
  const auto green = harness::enter_green_context(client.device().device, workload.sms);
  return time_on(harness::Client(MLA_BACKEND_CUDA, client.device().device), workload, kernel);
}

}  // namespace mla::cli
