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

}  // namespace mla
