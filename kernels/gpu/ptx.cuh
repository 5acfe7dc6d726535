// Named wrappers for the PTX that all supported NVIDIA GPUs have; sm90/ has Hopper's. Smem is
// addressed by 32-bit offsets, as the instructions take it.
#pragma once

#include <type_traits>

#include "kernels/common/numeric/numbers.hpp"

namespace mla::gpu {

inline constexpr uint32_t kAllLanes = 0xffffffffU;

MLA_DEVICE uint32_t smem_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Named barriers for kCount threads. sync_threads() arrives and waits; signal_threads() only
// arrives.
template <int kCount>
MLA_DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

// As sync_threads(), and returns whether any of the threads has the condition.
template <int kCount>
MLA_DEVICE bool any_thread(int barrier, bool condition) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(condition ? 1 : 0), "r"(barrier), "n"(kCount)
      : "memory");
  return any != 0;
}

template <int kCount>
MLA_DEVICE void signal_threads(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

// load_global and store_global are for a pointer whose address space the compiler cannot see.
template <class T>
MLA_DEVICE T load_global(const T* source) {
  __builtin_assume(__isGlobal(source));
  return *source;
}

template <class T>
MLA_DEVICE void store_global(T* destination, const T& value) {
  __builtin_assume(__isGlobal(destination));
  *destination = value;
}

// Returns an L2 cache policy: evict-first for data that is not read again, and else the normal one.
MLA_DEVICE uint64_t l2_policy(bool is_last_read) {
  uint64_t first = 0;
  uint64_t normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_last_read ? first : normal;
}

// cp.async: starts copying 16 bytes to smem. Unless `present`, it writes zeros and does not read
// `source`.
MLA_DEVICE void cp_async_chunk(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 16 : 0));
}

// The same, with an L2 cache policy.
MLA_DEVICE void cp_async_chunk(uint32_t destination, const void* source, bool present,
                               uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
      "l"(source), "r"(present ? 16 : 0), "l"(policy));
}

// cp.async: starts copying 4, 8 or 16 bytes to smem, by way of L1.
template <int kBytes>
MLA_DEVICE void cp_async_bytes(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(destination), "l"(source),
               "n"(kBytes));
}

// Returns once all of this thread's cp.async copies have landed.
MLA_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of cp.async copies, and waits until only the latest kPending groups are
// unfinished.
MLA_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
MLA_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// prmt: each nibble of `selector` picks one of the eight bytes. A nibble with 8 added gives that
// byte's sign bit in all eight bits.
MLA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Multiplies two pairs of 16-bit values. Subnormals are kept.
template <class T>
MLA_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (std::is_same_v<T, Bf16>) {  // NOLINT(bugprone-branch-clone): the asm differs
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    constexpr uint32_t kNegativeZeros = 0x80008000U;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(kNegativeZeros));
#endif
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  }
  return product;
}

// Lane l gives the address of 16-byte chunk l of 32, and receives word l of each group of eight
// chunks. With kTransposed, each group is first transposed as an 8 x 8 matrix of 16-bit values.
template <bool kTransposed = false>
MLA_DEVICE Chunk ldmatrix(uint32_t address) {
  Chunk words;
#define MLA_LDMATRIX(modifier)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])   \
               : "r"(address)                                                                 \
               : "memory")
  if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone): the asm differs
    MLA_LDMATRIX(".trans");
  } else {
    MLA_LDMATRIX("");
  }
#undef MLA_LDMATRIX
  return words;
}

}  // namespace mla::gpu
