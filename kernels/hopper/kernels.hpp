// The Hopper rows of the kernel table.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::hopper {

Kernel narrow_kernel();
Kernel wgmma_kernel();
Kernel quantized_kernel();
Kernel prefill_kernel();

}  // namespace mla::hopper
