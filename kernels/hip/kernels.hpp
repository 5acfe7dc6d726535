// The HIP row of the kernel table, and the steps that every GPU kernel shares.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::hip {

Kernel mma_kernel();
RowKernels row_kernels();

void plan(const Launch& launch);
void merge(const Launch& launch);
void merge_states(const StateMerge& m, Device& device, void* stream);

// Each returns why the device cannot run the kernel, or "".
std::string load_plan(Device& device);
std::string load_merge(Device& device);
std::string load_states(Device& device);

// Whether the code that the current device would run has wait_for_prior_kernel() compiled in.
bool waits_for_prior_kernel();

}  // namespace mla::hip
