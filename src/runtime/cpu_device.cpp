#include "src/runtime/cpu_device.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <tuple>

#include "src/runtime/cpu_quota.hpp"
#include "src/runtime/error.hpp"

namespace mla {
namespace {

constexpr size_t kAlignment = 256;

int usable_cores() {
  cpu_set_t set;
  const int cores = sched_getaffinity(0, sizeof set, &set) == 0
                        ? CPU_COUNT(&set)
                        : static_cast<int>(std::thread::hardware_concurrency());
  // Rounded down, since threads that outrun a quota are all stopped until its next period.
  return std::clamp(static_cast<int>(std::min<double>(cores, cpu_quota())), 1, kMaxCpuThreads);
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(CpuThreads threads) : threads_(threads) {
    if (threads.parallel_for == nullptr) pool_ = std::make_unique<ThreadPool>(threads.count);
    utsname system{};
    uname(&system);
    properties_.compute_units = threads.count;
    properties_.memory_bytes =
        static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    properties_.name = processor_name();
    properties_.architecture = system.machine;
    faults_.words = fault_words_.data();
  }

  // A forked child has none of the pool's threads, and its locks may be held for ever. So it leaves
  // the pool alone.
  ~CpuDevice() override {
    if (is_inherited()) std::ignore = pool_.release();
  }

  void run(Job job) {
    if (job.tasks <= 1 || is_inherited()) {
      for (int task = 0; task < job.tasks; ++task) job.run(task);
    } else if (pool_ != nullptr) {
      pool_->run(job);
    } else {
      threads_.parallel_for(
          threads_.user_data, job.tasks,
          [](void* erased, int32_t task) { static_cast<const Job*>(erased)->run(task); }, &job);
    }
  }

  int enter(void* /*stream*/) override { return 0; }
  void leave(int /*token*/) noexcept override {}

  void* allocate(size_t bytes) override {
    void* pointer = nullptr;
    if (posix_memalign(&pointer, kAlignment, bytes) != 0) {
      throw Error(MLA_ERROR_OUT_OF_MEMORY, fmt::format("allocating {} bytes failed", bytes));
    }
    return pointer;
  }

  void release(void* pointer) override { std::free(pointer); }

  void copy(void* destination, const void* source, size_t bytes, void* /*stream*/) override {
    std::memmove(destination, source, bytes);
  }

  void* create_stream() override { return nullptr; }
  void destroy_stream(void* /*stream*/) override {}
  void synchronize(void* /*stream*/) override {}

 private:
  CpuThreads threads_;
  std::unique_ptr<ThreadPool> pool_;  // null if the threads are the caller's
  std::array<uint32_t, kFaultKinds> fault_words_{};
};

}  // namespace

std::unique_ptr<Device> open_cpu(CpuThreads threads) {
  if (threads.count == 0) threads.count = usable_cores();
  return std::make_unique<CpuDevice>(threads);
}

void run_job(Device& device, const Job& job) { static_cast<CpuDevice&>(device).run(job); }

}  // namespace mla
