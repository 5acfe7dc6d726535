// The launches that GPU attention kernels share: the planner and the split-KV combine.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::gpu {

void plan(const Launch& launch);
void combine(const Launch& launch);

// Each loads its kernels, and returns why the device cannot run them, or "".
std::string load_plan(Device& device);
std::string load_combine(Device& device);

// The first step in loading any Hopper kernel, with a result like those above.
inline std::string load_sm90(Device& device) {
  const std::string& architecture = device.properties().architecture;
  return architecture == "sm_90" ? load_plan(device) : "needs an sm_90 GPU, not " + architecture;
}

// Whether the code that the current device would run has wait_for_prior_kernel() compiled in.
bool waits_for_prior_kernel();

}  // namespace mla::gpu
