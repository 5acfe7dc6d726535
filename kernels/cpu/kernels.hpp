// The CPU rows of the kernel table, and the steps that they share.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::cpu {

#ifdef __x86_64__
Kernel amx_kernel();
Kernel avx512_bf16_kernel();
Kernel avx512_kernel();
Kernel avx2_kernel();
#elif defined(__aarch64__)
Kernel neon_bf16_kernel();
#endif
Kernel portable_kernel();

void plan(const Launch& launch);
void combine(const Launch& launch);

}  // namespace mla::cpu
