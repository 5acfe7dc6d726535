// The host as a device.
#pragma once

#include <memory>

#include "src/runtime/device.hpp"
#include "src/runtime/thread_pool.hpp"

namespace mla {

inline constexpr int kMaxCpuThreads = 1024;

// Zero threads means as many as the process may use.
std::unique_ptr<Device> open_cpu(int threads);

// Of a device from open_cpu.
ThreadPool& thread_pool(Device& device);

// Calls `body` with the two ends of each thread's share of `count` items, which has at least
// `least`.
template <class Body>
void share_out(Device& device, int count, int least, Body body) {
  const int share = greater(ceil_div(count, device.properties().compute_units), least);
  thread_pool(device).run(ceil_div(count, share),
                          [&](int task) { body(task * share, lesser((task + 1) * share, count)); });
}

}  // namespace mla
