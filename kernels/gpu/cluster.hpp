// The blocks of a thread block cluster, which can read each other's smem. Only NVIDIA GPUs from
// sm_90 on have clusters of more than one block.
#pragma once

#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

inline constexpr int kMaxClusterBlocks = 8;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

struct Cluster {
  MLA_DEVICE static int blocks() { return static_cast<int>(__clusterSizeInBlocks()); }
  MLA_DEVICE static int rank() { return static_cast<int>(__clusterRelativeBlockRank()); }

  // A barrier for all of the cluster's threads, which publishes what each wrote to its own block's
  // smem. One must come before any read of another block, and one after the last.
  MLA_DEVICE static void sync() {
    if (blocks() == 1) return __syncthreads();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    // The usual barrier would also wait for global memory.
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
            : "memory");
#else
    __cluster_barrier_arrive();
#endif
    __cluster_barrier_wait();
  }

  // Returns the same place in the smem of another block.
  template <class T>
  MLA_DEVICE static T& in_block(int block, T& own) {
    return *static_cast<T*>(__cluster_map_shared_rank(&own, block));
  }
};

#else

struct Cluster {
  MLA_DEVICE static int blocks() { return 1; }
  MLA_DEVICE static int rank() { return 0; }
  MLA_DEVICE static void sync() { __syncthreads(); }

  template <class T>
  MLA_DEVICE static T& in_block(int /*block*/, T& own) {
    return own;
  }
};

#endif

}  // namespace mla::gpu
