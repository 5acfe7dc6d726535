// Selects the target's matrix instruction. matrix/operand.hpp describes their common interface.
#pragma once

#include "kernels/gpu/target.hpp"

#if MLA_GPU_CUDA
#include "kernels/gpu/matrix/mma_sync.hpp"
#elif MLA_CDNA
#include "kernels/gpu/matrix/mfma.hpp"
#elif MLA_RDNA
#include "kernels/gpu/matrix/wmma.hpp"
#else
#include "kernels/gpu/matrix/fma.hpp"
#endif

namespace mla::gpu {

// Moves an operand to CDNA's AGPRs, which only matrix and memory instructions can reach. That suits
// Q if the compiler can keep the accumulators in VGPRs, which the build then signals with
// MLA_SUMS_IN_VGPRS. Left alone, the compiler copies operands between the two register files in
// every tile.
MLA_DEVICE void move_to_second_file([[maybe_unused]] Operand& operand) {
#if MLA_CDNA && defined(__HIP_DEVICE_COMPILE__) && defined(MLA_SUMS_IN_VGPRS)
  auto words = bit_cast<uint32_t __attribute__((vector_size(16)))>(operand);
  asm("" : "+a"(words));
  operand = bit_cast<Operand>(words);
#endif
}

// row_max and row_sum reduce over the lanes that share a row of the accumulator.
MLA_DEVICE float row_max(float value) {
  MLA_UNROLL
  for (int step = 1; step < kLaneGroups; step *= 2)
    value = fmaxf(value, shuffle_xor(value, step * Mma::kGroupStride));
  return value;
}

MLA_DEVICE float row_sum(float value) {
  MLA_UNROLL
  for (int step = 1; step < kLaneGroups; step *= 2)
    value += shuffle_xor(value, step * Mma::kGroupStride);
  return value;
}

}  // namespace mla::gpu
