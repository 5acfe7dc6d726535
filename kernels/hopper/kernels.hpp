// The Hopper rows of the kernel table.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::gpu::hopper {

Kernel narrow_kernel();
Kernel wgmma_kernel();
Kernel quantized_kernel();
Kernel prefill_kernel();

// hopper_wgmma's, which also serve the calls of hopper_narrow.
const UnionSteps& wgmma_unions();

// Returns why the device cannot run unite_lists(), or "".
std::string load_list_unions(Device& device);
void unite_lists(const ListUnions& unions, Device& device, void* stream);

}  // namespace mla::gpu::hopper
