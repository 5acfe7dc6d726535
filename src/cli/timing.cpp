#include "src/cli/timing.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <numeric>
#include <thread>

#include "src/cli/text.hpp"
#include "src/cli/work.hpp"
#include "src/harness/replay.hpp"

namespace mla::cli {
namespace {

constexpr double kRotatedBytes = 400e6;
constexpr double kFewestCopies = 2;
constexpr double kMostCopies = 64;
constexpr double kBurstSeconds = 10e-3;
constexpr double kMostCalls = 2048;
constexpr std::chrono::milliseconds kPause(100);
constexpr size_t kBursts = 7;

// The reference takes a few microseconds for one row and one key.
constexpr double kCheckedPairs = 4e6;

// Lets the library and the machine refuse a shape before gigabytes are filled for it.
void require_feasible(const harness::Client& client, const harness::Shape& shape,
                      const char* kernel) {
  mla_cache cache = MLA_CACHE_INIT;
  cache.format = shape.format;
  cache.page_size = shape.page_size;
  cache.kv_heads = shape.kv_heads;
  cache.d_qk = shape.d_qk;
  cache.d_v = shape.d_v;
  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  args.batch = static_cast<int>(shape.kv_lens.size());
  args.q_len = shape.q_len;
  args.heads = shape.heads;
  args.cache = &cache;
  args.kernel = kernel;
  mla_call_info info = MLA_CALL_INFO_INIT;
  harness::check(mla_decode_query(client.context(), &args, &info));

  std::vector<int> padded = shape.kv_lens;
  for (int& length : padded) length += 2 * shape.page_size;
  const double bytes = Work(shape, padded).bytes;
  const double host =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  const double copies = kFewestCopies + (client.device().backend == MLA_BACKEND_CPU ? 1 : 0);
  if (bytes > host || bytes * copies > static_cast<double>(client.device().memory_bytes)) {
    fail("the shape's data is {:.1f} GB, and {} copies of it do not fit in memory", bytes / 1e9,
         copies);
  }
}

// The median time of call(i), over bursts in which i counts up.
double time_calls(const harness::Client& client, int copies, const std::function<void(int)>& call) {
  const auto record_burst = [&](int calls) {
    harness::Replay burst = harness::record(client, [&call, calls] {
      for (int index = 0; index < calls; ++index) call(index);
    });
    burst();  // a graph's first launch also uploads it
    return burst;
  };
  const double estimate = record_burst(copies)() / copies;
  const double rounds =
      std::clamp(std::round(kBurstSeconds / estimate / copies), 1.0, kMostCalls / copies);
  const int calls = static_cast<int>(rounds) * copies;
  const harness::Replay burst = record_burst(calls);
  std::array<double, kBursts> times{};
  for (double& time : times) {
    std::this_thread::sleep_for(kPause);
    time = burst() / calls;
  }
  std::ranges::sort(times);
  return times[kBursts / 2];
}

}  // namespace

Timing time_decode(const harness::Client& client, const harness::Shape& shape, const char* kernel) {
  require_feasible(client, shape, kernel);
  harness::RandomCase host(shape);
  const auto count = static_cast<int>(std::clamp(
      std::ceil(kRotatedBytes / Work(shape, shape.kv_lens).bytes), kFewestCopies, kMostCopies));
  std::deque<harness::DeviceCase> copies;
  for (int index = 0; index < count; ++index) {
    // As in a server, the layers of a step take turns with one plan and one workspace.
    copies.emplace_back(client, host, kernel, index > 0 ? &copies.front() : nullptr);
  }

  Timing timing;
  timing.kernel = copies.front().kernel();
  timing.plan_seconds = time_calls(client, 1, [&](int) { copies.front().plan(); });
  timing.seconds = time_calls(client, count, [&](int index) { copies[index % count].decode(); });

  copies.back().download_results(host);
  const double keys = std::accumulate(shape.kv_lens.begin(), shape.kv_lens.end(), 1.0);
  timing.accuracy = harness::measure(host, static_cast<int>(std::max(kCheckedPairs / keys, 2.0)));
  if (const uint32_t faults = client.take_faults(); faults != 0)
    fail("the call raised fault flags {:#x}", faults);
  return timing;
}

}  // namespace mla::cli
