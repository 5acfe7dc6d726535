// The few wave and block operations that HIP and CUDA spell differently.
#pragma once

#include "kernels/common/base.hpp"
#include "src/runtime/gpu_api.hpp"

#if MLA_GPU_CUDA
#define MLA_DYNAMIC_SHARED(type, name) extern __shared__ type name[];
#else
#define MLA_DYNAMIC_SHARED(type, name) HIP_DYNAMIC_SHARED(type, name)
#endif

namespace mla::hip {

inline constexpr int kWaveLanes = MLA_GPU_CUDA ? 32 : 64;

inline constexpr int kQuadValues = 4;
using Quad = Vector<float, kQuadValues>;

MLA_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
MLA_DEVICE int lane_index() { return thread_index() % kWaveLanes; }

// The same, but what follows from it is computed afresh rather than kept in registers over a loop.
MLA_DEVICE int unhoisted_lane_index() {
  int lane = lane_index();
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(lane));
#elif defined(__CUDA_ARCH__)
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#endif
  return lane & (kWaveLanes - 1);
}

// The same for a kernel's first parameter, whose fields would fill an AMD GPU's scalar registers.
template <class Parameter>
MLA_DEVICE const Parameter& unhoisted_first_parameter([[maybe_unused]] const Parameter& parameter) {
#ifdef __HIP_DEVICE_COMPILE__
  auto* first = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(first));
  return *(const Parameter*)first;  // only a C cast changes the address space
#else
  return parameter;  // NOLINT(bugprone-return-const-ref-from-parameter): it lasts as the kernel
                     // does
#endif
}

// A value that is the same in every lane, now known to the compiler to be.
MLA_DEVICE int uniform(int value) {
#if MLA_GPU_CUDA
  return __shfl_sync(0xffffffffU, value, 0);
#else
  return __builtin_amdgcn_readfirstlane(value);
#endif
}

MLA_DEVICE int wave_index() { return uniform(thread_index() / kWaveLanes); }

// A barrier for the `index`th `kThreads` threads of a block. AMD GPUs have one only for all.
template <int kThreads>
MLA_DEVICE void sync_among([[maybe_unused]] int index) {
#if MLA_GPU_CUDA
  asm volatile("bar.sync %0, %1;" ::"r"(index + 1), "n"(kThreads) : "memory");
#else
  __syncthreads();
#endif
}

MLA_DEVICE float shuffle_xor(float value, int lane_mask) {
#if MLA_GPU_CUDA
  return __shfl_xor_sync(0xffffffffU, value, lane_mask);
#else
  return __shfl_xor(value, lane_mask);
#endif
}

// For data that is not needed again, and should be the first to leave L2.
MLA_DEVICE Chunk load_last_time(const Chunk* from) {
#ifdef __CUDA_ARCH__
  Chunk chunk;
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], policy;}"
      : "=r"(chunk.at[0]), "=r"(chunk.at[1]), "=r"(chunk.at[2]), "=r"(chunk.at[3])
      : "l"(from)
      : "memory");
  return chunk;
#else
  return *from;
#endif
}

// Through a pointer whose origin the compiler cannot see. A flat load would hold up those of LDS.
MLA_DEVICE Chunk load_global(const Chunk* from) {
#ifdef __HIP_DEVICE_COMPILE__
  using Words = uint32_t __attribute__((vector_size(16)));
  const Words words = *(const __attribute__((address_space(1))) Words*)from;
  return bit_cast<Chunk>(words);
#else
  return *from;
#endif
}

// Starts copying a chunk, or zeros without reading `from`. Only NVIDIA GPUs have these two.
#if MLA_GPU_CUDA
MLA_DEVICE void copy_to_shared(Chunk* to, const Chunk* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(present ? 16 : 0));
}

MLA_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// The low or the high halves of two words, side by side.
MLA_DEVICE uint32_t zip_halves(uint32_t first, uint32_t second, bool high) {
#if MLA_GPU_CUDA
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
#else
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
#endif
}

// A kernel has one Layout. It is static on AMD GPUs, whose compiler plans registers by its size.
template <class Layout>
MLA_DEVICE Layout& shared_memory() {
#ifdef __HIPCC__
  __shared__ Chunk memory[ceil_div(sizeof(Layout), sizeof(Chunk))];
#else
  MLA_DYNAMIC_SHARED(Chunk, memory)  // NOLINT: the platform's macro declares it
#endif
  return *reinterpret_cast<Layout*>(memory);
}

}  // namespace mla::hip
