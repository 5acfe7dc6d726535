#include "src/core/kernel_table.hpp"

#include <array>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/processor.hpp"
#include "kernels/hip/kernels.hpp"
#include "kernels/hopper/kernels.hpp"

namespace mla {

std::span<const Kernel> kernel_table() {
  static const std::array table{
#if MLA_HOPPER
      hopper::wgmma_kernel(),
      hopper::quantized_kernel(),
      hopper::prefill_kernel(),
#endif
#if MLA_GPU_CUDA || MLA_GPU_HIP
      hip::mma_kernel(),
#endif
#ifdef __x86_64__
      cpu::amx_kernel(),
      cpu::has_fast_pairs() ? cpu::avx512_bf16_kernel() : cpu::avx512_kernel(),
      cpu::has_fast_pairs() ? cpu::avx512_kernel() : cpu::avx512_bf16_kernel(),
      cpu::avx2_kernel(),
#endif
      cpu::portable_kernel(),
  };
  return table;
}

}  // namespace mla
