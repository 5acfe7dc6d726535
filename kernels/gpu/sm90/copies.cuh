// Named wrappers for Hopper's loads, asynchronous copies and prefetches.
#pragma once

#include <cuda.h>

#include "kernels/gpu/sm90/barriers.cuh"

namespace mla::gpu::hopper {

// Loads 16 bytes into registers, bypassing L1.
MLA_DEVICE Chunk load_chunk(const Chunk* source, uint64_t policy) {
  Chunk chunk;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(chunk.at[0]), "=r"(chunk.at[1]), "=r"(chunk.at[2]), "=r"(chunk.at[3])
               : "l"(source), "l"(policy));
  return chunk;
}

MLA_DEVICE void store_chunk(Chunk* destination, const Chunk& chunk, uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(destination),
               "r"(chunk.at[0]), "r"(chunk.at[1]), "r"(chunk.at[2]), "r"(chunk.at[3]), "l"(policy));
}

// Ordinary loads that the compiler cannot sink to their first use.
MLA_DEVICE float load_now(const float* source) {
  float value;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(source));
  return value;
}

MLA_DEVICE float2 load_now(const float2* source) {
  float2 value;
  asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "l"(source));
  return value;
}

MLA_DEVICE void cp_async_half_chunk(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 8 : 0)
               : "memory");
}

// Starts a bulk copy of a multiple of 16 bytes, which `barrier` must expect.
MLA_DEVICE void bulk_copy(uint32_t destination, const void* source, int bytes, Barrier& barrier,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Starts adding 64-bit integers in smem to those in global memory, atomically. They are a multiple
// of 16 bytes.
MLA_DEVICE void bulk_add(uint64_t* destination, uint32_t source, int bytes, uint64_t policy) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.L2::cache_hint.add.u64 [%0], [%1], %2, "
      "%3;"
      " cp.async.bulk.commit_group;" ::"l"(destination),
      "r"(source), "r"(bytes), "l"(policy)
      : "memory");
}

// The same for floats.
MLA_DEVICE void bulk_add(Quad* destination, uint32_t source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      " cp.async.bulk.commit_group;" ::"l"(destination),
      "r"(source), "r"(bytes)
      : "memory");
}

// Adds four floats to those in global memory, each atomically.
MLA_DEVICE void add_atomically(Quad* destination, const Quad& terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "f"(terms.at[0]),
               "f"(terms.at[1]), "f"(terms.at[2]), "f"(terms.at[3]));
}

// Returns once this thread's bulk_add() calls have read their smem.
MLA_DEVICE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Starts bringing a multiple of 16 bytes into L2.
MLA_DEVICE void bulk_prefetch(const void* source, int bytes, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(policy));
}

// L2 policies, as createpolicy encodes them for a whole access.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12f0000000000000;

// The coordinates at which a TMA box starts. kernels/hopper/tensor_map.hpp names the axes.
struct BoxOrigin {
  int at[5];
};

MLA_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

MLA_DEVICE void tma_load(uint32_t destination, const CUtensorMap& map, BoxOrigin box,
                         Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Prefetches a TMA box into L2.
MLA_DEVICE void tma_prefetch(const CUtensorMap& map, BoxOrigin box, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], %6;" ::
          "l"(&map),
      "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "l"(policy));
}

// As tma_load(), into both blocks of a cluster of two.
MLA_DEVICE void tma_load_multicast(uint32_t destination, const CUtensorMap& map, BoxOrigin box,
                                   Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(barrier.address()), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace mla::gpu::hopper
