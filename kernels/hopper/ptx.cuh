// Named wrappers for Hopper's barriers, asynchronous copies and warp instructions.
// Shared memory is addressed by 32-bit offsets, as the instructions take it.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "kernels/common/numbers.hpp"

namespace mla::hopper {

inline constexpr int kWarpLanes = 32;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpLanes;
inline constexpr uint32_t kAllLanes = 0xffffffffU;
inline constexpr size_t kMaxSharedBytes = size_t{227} * 1024;

MLA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

MLA_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpLanes); }

// The same, but what follows from it is computed afresh rather than kept in registers over a loop.
MLA_DEVICE int unhoisted_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpLanes);
  return lane;
}

// The same for a warp's inner loop, where asking the hardware each time would be too slow.
class KeptLane {
 public:
  MLA_DEVICE KeptLane() : lane_(__shfl_sync(kAllLanes, lane_index(), lane_index())) {}

  MLA_DEVICE int get() {
    asm volatile("" : "+r"(lane_));
    __builtin_assume(lane_ >= 0 && lane_ < kWarpLanes);
    return lane_;
  }

 private:
  int lane_;
};

MLA_DEVICE int warp_in_group() { return static_cast<int>(threadIdx.x / kWarpLanes % kGroupWarps); }

// Lane 0's value. The compiler then knows that the warp agrees on it, and keeps it, and whatever
// follows from it, in uniform registers.
MLA_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

MLA_DEVICE int warpgroup_index() { return uniform(static_cast<int>(threadIdx.x / kGroupThreads)); }

// True in one lane. A TMA copy under any other condition is compiled as a loop over the lanes.
MLA_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
MLA_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MLA_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// `kCount` threads meet at a barrier, where only those that call the first of these wait.
template <int kCount>
MLA_DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

template <int kCount>
MLA_DEVICE void signal_threads(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

// A barrier for one warpgroup. Barrier 0 is __syncthreads.
MLA_DEVICE void sync_warpgroup(int barrier) { sync_threads<kGroupThreads>(barrier); }

// As sync_warpgroup, and whether `condition` holds in any of its threads.
template <int kBarrier>
MLA_DEVICE bool any_in_warpgroup(bool condition) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(int{condition}), "n"(kBarrier), "n"(kGroupThreads)
      : "memory");
  return any != 0;
}

MLA_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// These two order a block's accesses to global memory, before and after, with those of any other.
MLA_DEVICE uint32_t add_in_order(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.add.acq_rel.gpu.global.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

MLA_DEVICE uint32_t load_in_order(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Orders ordinary shared-memory accesses before those of wgmma and TMA.
MLA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MLA_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// An mbarrier. Its phases alternate between parity 0 and 1. Every thread whose accesses it orders
// arrives for itself, since a race checker does not let one lane stand for its warp.
class Barrier {
 public:
  MLA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  MLA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Predicated, since a branch between two wgmmas would serialize them.
  MLA_DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address()),
        "r"(int{condition})
        : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster.
  MLA_DEVICE void arrive_in(int rank) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered `bytes`.
  MLA_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's copy_chunk calls have landed.
  MLA_DEVICE void await_chunks() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  MLA_DEVICE bool completed(int parity) {
    uint32_t done;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.b32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  MLA_DEVICE bool completed_for_warp(int parity) {
    return __all_sync(kAllLanes, completed(parity));
  }

  MLA_DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        " @!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // The same, but the warp sleeps. Polling would slow the shared memory accesses of the others.
  MLA_DEVICE void sleep_until(int parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000000;"
        " @!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  MLA_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A place in a ring of barriers.
template <int kSize>
struct RingCursor {
  int index = 0;
  int parity = 0;

  MLA_DEVICE void advance() {
    if (++index < kSize) return;
    index = 0;
    parity ^= 1;
  }

  MLA_DEVICE RingCursor next() const {
    RingCursor moved = *this;
    moved.advance();
    return moved;
  }

  MLA_DEVICE int before() const { return (index > 0 ? index : kSize) - 1; }
};

// Into registers, and past L1.
MLA_DEVICE Chunk load_chunk(const Chunk* source, uint64_t policy) {
  Chunk chunk;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(chunk.at[0]), "=r"(chunk.at[1]), "=r"(chunk.at[2]), "=r"(chunk.at[3])
               : "l"(source), "l"(policy));
  return chunk;
}

// Starts copying 16 bytes to shared memory, or zeros without reading `source`.
MLA_DEVICE void copy_chunk(uint32_t destination, const void* source, bool present,
                           uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
      "l"(source), "r"(present ? 16 : 0), "l"(policy)
      : "memory");
}

// Returns once this thread's chunks have landed.
MLA_DEVICE void wait_for_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

MLA_DEVICE void copy_half_chunk(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 8 : 0)
               : "memory");
}

// Starts copying a multiple of 16 bytes, which the barrier must expect.
MLA_DEVICE void copy_bytes(uint32_t destination, const void* source, int bytes, Barrier& barrier,
                           uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Starts bringing a multiple of 16 bytes into L2.
MLA_DEVICE void prefetch_bytes(const void* source, int bytes, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(policy));
}

// L2 policies, as createpolicy encodes them for a whole access.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12f0000000000000;

// Where a box starts in a tensor map (see tensor_map.hpp).
struct BoxOrigin {
  int at[5];
};

MLA_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

MLA_DEVICE void copy_box(uint32_t destination, const CUtensorMap& map, BoxOrigin box,
                         Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(barrier.address()), "l"(policy)
      : "memory");
}

// The same, but only as far as L2.
MLA_DEVICE void prefetch_box(const CUtensorMap& map, BoxOrigin box, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], %6;" ::
          "l"(&map),
      "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "l"(policy));
}

// As copy_box, into both blocks of a cluster of two.
MLA_DEVICE void copy_box_to_pair(uint32_t destination, const CUtensorMap& map, BoxOrigin box,
                                 Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(barrier.address()), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

// A warp's 16x16 piece of a wgmma's A operand.
struct Fragment {
  uint32_t words[4];
};

// Lane l names row l % 16, columns 8 * (l / 16) on.
MLA_DEVICE Fragment load_fragment(uint32_t address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}

MLA_DEVICE void store_fragment(uint32_t address, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
               : "memory");
}

// Each 8 x 8 quarter is stored transposed.
MLA_DEVICE void store_fragment_transposed(uint32_t address, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
      : "memory");
}

// Each nibble of `selector` picks one of the eight bytes; with 8 added, that byte's sign, repeated.
MLA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Arithmetic on two 16-bit values at once. Subnormals are kept.
template <class T>
MLA_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (std::is_same_v<T, Bf16>) {  // NOLINT(bugprone-branch-clone): the asm differs
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  }
  return product;
}

// The signs of the result mean nothing, and NaN is passed over.
MLA_DEVICE uint32_t larger_bf16_magnitudes(uint32_t a, uint32_t b) {
  uint32_t larger;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// Of the low or the high two bytes of a word.
MLA_DEVICE uint32_t e4m3_pair_to_fp16(uint32_t codes, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

MLA_DEVICE uint32_t e5m2_pair_to_fp16(uint32_t codes, int half) {
  return permute_bytes(codes, 0, half == 0 ? 0x1404 : 0x3424);
}

}  // namespace mla::hopper
