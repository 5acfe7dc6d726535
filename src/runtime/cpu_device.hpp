// The host as a device.
#pragma once

#include <algorithm>
#include <memory>

#include "src/runtime/device.hpp"
#include "src/runtime/thread_pool.hpp"

namespace mla {

inline constexpr int kMaxCpuThreads = 1024;

// The threads of a CPU device.
struct CpuThreads {
  using Task = void (*)(void* job, int32_t index);

  int count = 0;  // 0 for as many as the process may use
  // If set, it runs every job on the caller's threads, and the device starts none.
  void (*parallel_for)(void* user_data, int32_t tasks, Task run, void* job) = nullptr;
  void* user_data = nullptr;
};

std::unique_ptr<Device> open_cpu(CpuThreads threads);

// On the threads of a device from open_cpu.
void run_job(Device& device, const Job& job);

// Calls body(0) to body(tasks - 1) on the device's threads and waits for them, without allocating.
// The body must not throw.
template <class Body>
void parallel_for(Device& device, int tasks, const Body& body,
                  Subnormals subnormals = Subnormals::kFlush) {
  run_job(device, {tasks, subnormals, &body, [](const void* erased, int task) {
                     (*static_cast<const Body*>(erased))(task);
                   }});
}

// Calls `body` with the two ends of each thread's share of `count` items, which has at least
// `least`.
template <class Body>
void share_out(Device& device, int count, int least, Body body,
               Subnormals subnormals = Subnormals::kFlush) {
  const int share = std::max((count - 1) / device.properties().compute_units + 1, least);
  parallel_for(
      device, (count + share - 1) / share,
      [&](int task) { body(task * share, std::min((task + 1) * share, count)); }, subnormals);
}

}  // namespace mla
