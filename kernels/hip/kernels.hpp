// The portable GPU attention kernel's row of the kernel table.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::gpu::hip {

Kernel mma_kernel();

}  // namespace mla::gpu::hip
