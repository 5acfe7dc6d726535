// The Hopper rows of the kernel table.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::gpu::hopper {

Kernel narrow_kernel();
Kernel wgmma_kernel();
Kernel quantized_kernel();
Kernel prefill_kernel();

}  // namespace mla::gpu::hopper
