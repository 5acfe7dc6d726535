// A device, and which kernels of the table it can run.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/common/kernel.hpp"

namespace mla {

// The GPU platform of this build, if it has one.
inline constexpr std::optional<Platform> kGpuPlatform = MLA_GPU_CUDA  ? Platform::kCuda
                                                        : MLA_GPU_HIP ? Platform::kHip
                                                                      : std::optional<Platform>();

int count_devices(Platform platform);

// Constant once made, which is what lets threads share it.
class Context {
 public:
  Context(Platform platform, int device, int cpu_threads);

  Device& device() const { return *device_; }

  RowKernels row_kernels() const;

  // Why a kernel of the table cannot run here, or "".
  const std::string& unavailable(const Kernel& kernel) const;

  // The kernel named by `forced`, or else the first that accepts the problem. Each that declines
  // before it adds a line to `declined`, if that is given.
  const Kernel& select(const Problem& problem, const char* forced,
                       std::string* declined = nullptr) const;

 private:
  const Kernel& force(const Problem& problem, const char* name) const;
  const char* refusal(const Kernel& kernel, const Problem& problem) const;

  std::unique_ptr<Device> device_;
  std::vector<std::string> unavailable_;
};

}  // namespace mla
