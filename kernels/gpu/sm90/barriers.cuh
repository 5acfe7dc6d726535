// Named wrappers for Hopper's barriers and fences.
#pragma once

#include "kernels/gpu/sm90/ptx.cuh"

namespace mla::gpu::hopper {

// A barrier for one warpgroup. Barrier 0 is __syncthreads.
MLA_DEVICE void sync_warpgroup(int barrier) { sync_threads<kGroupThreads>(barrier); }

// As sync_warpgroup(), and returns whether `condition` holds in any of the warpgroup's threads.
template <int kBarrier>
MLA_DEVICE bool any_in_warpgroup(bool condition) {
  return any_thread<kGroupThreads>(kBarrier, condition);
}

MLA_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// add_in_order and load_in_order have acquire and release semantics over the whole GPU.
MLA_DEVICE uint64_t add_in_order(uint64_t* counter, uint64_t amount) {
  uint64_t before;
  asm volatile("atom.add.acq_rel.gpu.global.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(counter), "l"(amount)
               : "memory");
  return before;
}

MLA_DEVICE uint64_t load_in_order(const uint64_t* counter) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
  return value;
}

// The next three are relaxed atomics over the whole GPU, which order no other address.
MLA_DEVICE uint64_t load_relaxed(const uint64_t* counter) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
  return value;
}

MLA_DEVICE void exchange(uint64_t* counter, uint64_t value) {
  asm volatile("{.reg .b64 old; atom.exch.relaxed.gpu.global.b64 old, [%0], %1;}" ::"l"(counter),
               "l"(value)
               : "memory");
}

MLA_DEVICE bool compare_and_swap(uint64_t* counter, uint64_t expected, uint64_t value) {
  uint64_t before;
  asm volatile("atom.cas.relaxed.gpu.global.b64 %0, [%1], %2, %3;"
               : "=l"(before)
               : "l"(counter), "l"(expected), "l"(value)
               : "memory");
  return before == expected;
}

// Orders ordinary smem accesses before those of wgmma and TMA.
MLA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MLA_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// An mbarrier. Its phases alternate between parity 0 and 1. Every thread whose accesses it orders
// arrives for itself, since compute-sanitizer's racecheck does not let one lane stand for its warp.
class Barrier {
 public:
  MLA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  MLA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives under a predicate, since a branch between two wgmmas would serialize them.
  MLA_DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address()),
        "r"(int{condition})
        : "memory");
  }

  // Arrives at the barrier with the same address in block `rank` of the cluster.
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

  // Holds the phase open until this thread's cp_async_chunk calls have landed.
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

  // As wait(), but the warp sleeps. Polling would slow the smem accesses of other warps.
  MLA_DEVICE void sleep_until(int parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000000;"
        " @!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  MLA_DEVICE uint32_t address() const { return smem_address(&state_); }

 private:
  uint64_t state_;
};

// A pipeline state: a stage of a ring of barriers, and the parity of its phase.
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

  // Returns the state `count` stages back. In the first lap its parity is one that a new barrier
  // counts as completed.
  MLA_DEVICE RingCursor behind(int count) const {
    return index >= count ? RingCursor{index - count, parity}
                          : RingCursor{index + kSize - count, parity ^ 1};
  }

  MLA_DEVICE int before() const { return (index > 0 ? index : kSize) - 1; }
};

}  // namespace mla::gpu::hopper
