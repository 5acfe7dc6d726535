#include "src/core/kernel_table.hpp"

#include <array>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/processor.hpp"
#include "kernels/hip/kernels.hpp"
#include "kernels/hopper/kernels.hpp"
#include "kernels/ops/backward/attention.hpp"
#include "kernels/ops/backward/scan.hpp"
#include "kernels/ops/backward/vsa.hpp"
#include "kernels/ops/select/select.hpp"
#include "kernels/ops/topk/topk.hpp"

#if MLA_GPU_CUDA || MLA_GPU_HIP
#define MLA_ON_EACH_PLATFORM(kernel) gpu::kernel(), cpu::kernel()
#else
#define MLA_ON_EACH_PLATFORM(kernel) cpu::kernel()
#endif

namespace mla {

std::span<const Kernel> kernel_table() {
  static const std::array table{
#if MLA_HOPPER
      gpu::hopper::narrow_kernel(),
      gpu::hopper::wgmma_kernel(),
      gpu::hopper::quantized_kernel(),
      gpu::hopper::prefill_kernel(),
#endif
#if MLA_GPU_CUDA || MLA_GPU_HIP
      gpu::hip::mma_kernel(),
#endif
#ifdef __x86_64__
      cpu::amx_kernel(),
      cpu::has_fast_pairs() ? cpu::avx512_bf16_kernel() : cpu::avx512_kernel(),
      cpu::has_fast_pairs() ? cpu::avx512_kernel() : cpu::avx512_bf16_kernel(),
      cpu::avx2_kernel(),
#elif defined(__aarch64__)
      cpu::neon_bf16_kernel(),
#endif
      cpu::portable_kernel(),

#if MLA_SELECT && MLA_HOPPER
      gpu::hopper::select_kernel(),
#endif
#if MLA_SELECT
      MLA_ON_EACH_PLATFORM(select_kernel),
#endif
#if MLA_SELECT || MLA_VSA
      MLA_ON_EACH_PLATFORM(topk_kernel),
#endif
#if MLA_VSA
      MLA_ON_EACH_PLATFORM(vsa_kernel),
#endif
#if MLA_SCAN
      MLA_ON_EACH_PLATFORM(scan_kernel),
#endif

#if MLA_BACKWARD
#if MLA_HOPPER
      gpu::hopper::backward_kernel(),
      gpu::hopper::sparse_backward_kernel(),
#endif
#if MLA_GPU_CUDA || MLA_GPU_HIP
      gpu::hip::backward_kernel(),
#endif
      cpu::backward_kernel(),
#if MLA_VSA
      MLA_ON_EACH_PLATFORM(vsa_backward_kernel),
#endif
#if MLA_SCAN
      MLA_ON_EACH_PLATFORM(scan_backward_kernel),
#endif
#endif
  };
  return table;
}

}  // namespace mla
