// The few wave and block operations that HIP and CUDA spell differently.
#pragma once

#include "kernels/common/numeric/math.hpp"
#include "kernels/gpu/target.hpp"
#include "src/runtime/gpu_api.hpp"

#if MLA_GPU_CUDA
#include "kernels/gpu/ptx.cuh"
#define MLA_DYNAMIC_SMEM(type, name) extern __shared__ type name[];
#else
#define MLA_DYNAMIC_SMEM(type, name) HIP_DYNAMIC_SHARED(type, name)
#endif

namespace mla::gpu {

inline constexpr int kQuadValues = 4;
using Quad = Vector<float, kQuadValues>;

MLA_DEVICE int thread_index() {
  const unsigned thread = threadIdx.x;
#ifdef __CUDA_ARCH__
  __builtin_assume(thread < 1024);  // or nvcc divides it as if it could be negative
#endif
  return static_cast<int>(thread);
}
MLA_DEVICE int lane_index() { return thread_index() % kWaveLanes; }

// The index of this block in a grid that spread() made.
MLA_DEVICE int spread_index() { return static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x); }

// As lane_index(), but opaque to the compiler. Values derived from it are recomputed where they are
// used, and not hoisted out of a loop into registers.
MLA_DEVICE int unhoisted_lane_index() {
  int lane = lane_index();
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(lane));
  return lane & (kWaveLanes - 1);
#elif defined(__CUDA_ARCH__)
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWaveLanes);
  return lane;
#else
  return lane;
#endif
}

MLA_DEVICE int unhoisted_thread_index() {
  int thread = thread_index();
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(thread));
#elif defined(__CUDA_ARCH__)
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
#endif
  return thread & 1023;
}

// Makes a kernel's first parameter opaque in the same way, since its hoisted fields would fill an
// AMD GPU's scalar registers.
template <class Parameter>
MLA_DEVICE const Parameter& unhoisted_first_parameter([[maybe_unused]] const Parameter& parameter) {
#ifdef __HIP_DEVICE_COMPILE__
  auto* first = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(first));
  return *(const Parameter*)first;  // only a C cast changes the address space
#else
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it lasts as long as the kernel
  return parameter;
#endif
}

// Takes a value that is equal in every lane, and lets the compiler keep it in a scalar or uniform
// register.
MLA_DEVICE int uniform(int value) {
#if MLA_GPU_CUDA
  return __shfl_sync(kAllLanes, value, 0);
#else
  return __builtin_amdgcn_readfirstlane(value);
#endif
}

MLA_DEVICE int wave_index() { return uniform(thread_index() / kWaveLanes); }

#if !MLA_GPU_CUDA
// Returns a bit for each lane whose condition is true. Before clang 19, waves of 32 lanes lack the
// builtin.
MLA_DEVICE uint64_t ballot(bool condition) {
#if defined(__HIPCC__) && __clang_major__ < 19
  return __ballot(condition ? 1 : 0);
#else
  return __builtin_amdgcn_ballot_w64(condition);
#endif
}
#endif

MLA_DEVICE bool any_lane(bool condition) {
#if MLA_GPU_CUDA
  return __any_sync(kAllLanes, condition ? 1 : 0) != 0;
#else
  return ballot(condition) != 0;
#endif
}

// A scheduling barrier for AMD's compiler, which would otherwise issue every LDS read at once and
// run out of registers.
MLA_DEVICE void keep_order() {
#ifdef __HIP_DEVICE_COMPILE__
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Calls use(i, read(i)) for kCount items of smem in order, reading kBatch items ahead. Left alone,
// AMD's compiler would save registers and wait for every read, which a SIMD with a single wave
// cannot hide.
template <int kCount, int kBatch, class Read, class Use>
MLA_DEVICE void read_ahead(Read read, Use use) {
  decltype(read(0)) items[kCount];
  MLA_UNROLL
  for (int first = -kBatch; first < kCount; first += max(kBatch, 1)) {
#if MLA_CDNA && defined(__HIP_DEVICE_COMPILE__)
    constexpr int kOnlyLds = 0xc07f;
    if (kBatch > 0 && first >= 0) __builtin_amdgcn_s_waitcnt(kOnlyLds);
#endif
    MLA_UNROLL
    for (int i = first + kBatch; i < min(first + kBatch + max(kBatch, 1), kCount); ++i)
      items[i] = read(i);
    keep_order();
    MLA_UNROLL
    for (int i = max(first, 0); i < min(first + max(kBatch, 1), kCount); ++i) use(i, items[i]);
    if (first + kBatch < kCount) keep_order();
  }
}

// A named barrier for group `index` of kThreads threads. AMD GPUs have only the barrier for the
// whole block.
template <int kThreads>
MLA_DEVICE void sync_among([[maybe_unused]] int index) {
#if MLA_NVIDIA_SCHEDULE
  sync_threads<kThreads>(index + 1);
#else
  __syncthreads();
#endif
}

// Returns the 32-bit value of the lane whose index differs from this one's by `lane_mask`.
template <class T>
MLA_DEVICE T shuffle_xor(T value, int lane_mask) {
#if MLA_GPU_CUDA
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
#else
  return bit_cast<T>(
      __builtin_amdgcn_ds_bpermute((lane_index() ^ lane_mask) * 4, bit_cast<int>(value)));
#endif
}

// Returns the largest value in each group of `lanes` adjacent lanes, which is a power of two and at
// most kMaxLanes.
template <int kMaxLanes>
MLA_DEVICE uint32_t max_among(int lanes, uint32_t value) {
  MLA_UNROLL
  for (int mask = 1; mask < kMaxLanes; mask *= 2) {
    if (mask < lanes) value = max(value, shuffle_xor(value, mask));
  }
  return value;
}

// Loads data that is not read again, and so should be the first to leave L2.
MLA_DEVICE Chunk load_last_time(const Chunk* from) {
#ifdef __CUDA_ARCH__
  Chunk chunk;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(chunk.at[0]), "=r"(chunk.at[1]), "=r"(chunk.at[2]), "=r"(chunk.at[3])
               : "l"(from), "l"(l2_policy(true))
               : "memory");
  return chunk;
#else
  return *from;
#endif
}

// Loads from global memory through a pointer whose address space the compiler cannot see. A flat
// load would stall LDS accesses.
template <int kWords>
MLA_DEVICE void load_global(Vector<uint32_t, kWords>& to, const char* from) {
#ifdef __HIP_DEVICE_COMPILE__
  using Words = uint32_t __attribute__((ext_vector_type(kWords)));
  const Words words = *(const __attribute__((address_space(1))) Words*)from;
  // Copy word by word, since clang keeps an array that is only ever copied whole in scratch memory.
  MLA_UNROLL
  for (int word = 0; word < kWords; ++word) to.at[word] = words[word];
#elif MLA_GPU_CUDA
  to = load_global(reinterpret_cast<const Vector<uint32_t, kWords>*>(from));
#else
  to = *reinterpret_cast<const Vector<uint32_t, kWords>*>(from);
#endif
}

// Waits once for all of a wave's global loads, where the compiler would spend an s_waitcnt on each.
MLA_DEVICE void wait_for_loads() {
#if MLA_CDNA && defined(__HIP_DEVICE_COMPILE__)
  constexpr int kOnlyVectorMemory = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kOnlyVectorMemory);
#endif
}

// Packs the low halves, or the high halves, of two words into one.
MLA_DEVICE uint32_t zip_halves(uint32_t first, uint32_t second, bool high) {
#if MLA_GPU_CUDA
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
#else
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
#endif
}

// Returns the block's smem as a Layout, of which a kernel has only one. It is a static allocation
// on AMD GPUs, whose compiler budgets registers by its size.
template <class Layout>
MLA_DEVICE Layout& smem_as() {
#ifdef __HIPCC__
  __shared__ Chunk smem_base[ceil_div(sizeof(Layout), sizeof(Chunk))];
#else
  MLA_DYNAMIC_SMEM(Chunk, smem_base)  // NOLINT: the platform's macro declares it
#endif
  return *reinterpret_cast<Layout*>(smem_base);
}

// load_smem and store_smem are one instruction each, whose bank conflicts the wave simulator
// counts.
template <class Value>
MLA_DEVICE Value load_smem(const Value& from, [[maybe_unused]] int line = __builtin_LINE()) {
#ifdef MLA_SIMULATED
  sim::note_lds_instruction(&from, sizeof from, false, line);
#endif
  return from;
}

template <class Value>
MLA_DEVICE void store_smem(Value& to, const Value& value,
                           [[maybe_unused]] int line = __builtin_LINE()) {
#ifdef MLA_SIMULATED
  sim::note_lds_instruction(&to, sizeof to, true, line);
#endif
  to = value;
}

}  // namespace mla::gpu
