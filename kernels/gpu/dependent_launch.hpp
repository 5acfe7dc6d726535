// Programmatic dependent launch: on sm_90 and later a kernel starts while the one before it in the
// stream is finishing, which hides its launch. Elsewhere these do nothing.
#pragma once

#include "kernels/common/numeric/math.hpp"

namespace mla::gpu {

// Returns once the prior kernel has finished and its writes are visible.
MLA_DEVICE void wait_for_prior_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline constexpr int kCacheLineBytes = 128;

// A prefetch is only a hint, so it may come before wait_for_prior_kernel().
MLA_DEVICE void prefetch_to_l2([[maybe_unused]] const void* line) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
#endif
}

// Prefetches a kernel's parameter into the constant cache, where the first use of each line would
// otherwise stall in turn. The warps of a block share out the lines.
template <class Parameter>
MLA_DEVICE void prefetch_parameter([[maybe_unused]] const Parameter& parameter) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  constexpr unsigned kLineWords = 16;
  constexpr unsigned kWords = sizeof(Parameter) / sizeof(uint32_t);
  const auto* words = reinterpret_cast<const uint32_t*>(&parameter);
  // Warps take lines from the last warp down, so that warp 0 has the least to wait for.
  const unsigned line = (blockDim.x - 1 - threadIdx.x) / 32;
  uint32_t mixed = 0;
  MLA_NO_UNROLL
  for (unsigned i = line * kLineWords; i < kWords; i += blockDim.x / 32 * kLineWords)
    mixed ^= words[i];
  // This harmless use keeps the compiler from dropping the loads.
  if (mixed == UINT32_MAX) __nanosleep(0);
#endif
}

// Once every block has called this, the next kernel may start. A kernel whose blocks end at
// different times should not call it, since the next kernel's blocks would crowd onto the first SMs
// to have room.
MLA_DEVICE void allow_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace mla::gpu
