// Named wrappers for the PTX that all supported NVIDIA GPUs have; sm90/ has Hopper's. Smem is
// addressed by 32-bit offsets, as the instructions take it.
#pragma once

#include "kernels/common/numeric/math.hpp"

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
MLA_DEVICE void cp_async_chunk(uint32_t destination, const void* source, bool present,
                               uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
      "l"(source), "r"(present ? 16 : 0), "l"(policy));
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
