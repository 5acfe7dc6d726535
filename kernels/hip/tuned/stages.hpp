// The pipeline stages of the producers: how KV tiles take turns in smem.
#pragma once

#include "kernels/gpu/wave.hpp"
#include "kernels/hip/call.hpp"

namespace mla::gpu::hip {

// Stages for tiles that wait in registers until the producer's store(). With two stages, that store
// need not wait for the waves that still read the tile before.
template <class Stage, int kCount>
class RegisterStages {
 public:
  static constexpr bool kIsAsynchronous = false;
  static constexpr bool kHasSpare = kCount > 1;
  using Stages = Stage[kCount];

  MLA_DEVICE RegisterStages(Stages& stages, const LaunchTuning& /*tuning*/) : stages_(stages) {}

  MLA_DEVICE const Stage& take() const { return stages_[stored_ % kCount]; }

 protected:
  MLA_DEVICE Stage& replace() { return stages_[++stored_ % kCount]; }

 private:
  Stages& stages_;
  unsigned stored_ = 0;
};

// One spare stage, one in use and two being loaded. Loading further ahead is slower.
inline constexpr int kMaxStages = 4;

#if MLA_GPU_CUDA
// Stages for tiles that cp.async copies straight to smem. A launch allocates only
// LaunchTuning::stages of them.
template <class Stage>
class CopiedStages {
 public:
  static constexpr bool kIsAsynchronous = true;
  using Stages = Stage[kMaxStages];

  MLA_DEVICE CopiedStages(Stages& stages, const LaunchTuning& tuning)
      : stages_(stages), tuning_(tuning), policy_(l2_policy(tuning.reads_once)) {}

  // Whether a tile may still be read after the next one has arrived.
  MLA_DEVICE bool has_spare_stage() const { return tuning_.stages > 2; }

  // Waits for this thread's copies of the tile that take() returns next.
  MLA_DEVICE static void wait() { cp_async_wait<1>(); }
  MLA_DEVICE static void wait_for_all() { cp_async_wait<0>(); }

  MLA_DEVICE const Stage& take() {
    current_ = after(current_);
    return stages_[current_];
  }

  // Returns the tile taken last, or with `before`, the one before it, which needs a spare stage.
  MLA_DEVICE const Stage& taken(bool before) const {
    return stages_[before ? (current_ == 0 ? tuning_.stages : current_) - 1 : current_];
  }

 protected:
  MLA_DEVICE Stage& filling() const { return stages_[filling_]; }
  MLA_DEVICE void start_tile() { filling_ = after(filling_); }

  // wait() does not wait for the latest commit group. If only one tile is loaded ahead, that must
  // be an empty group.
  MLA_DEVICE void end_tile() const {
    cp_async_commit();
    if (tuning_.tiles_ahead() == 1) cp_async_commit();
  }

  // Starts copying a chunk. Unless it is `present`, writes zeros and does not read `from`.
  MLA_DEVICE void copy(Chunk& to, const char* from, bool present) const {
    cp_async_chunk(smem_address(&to), from, present, policy_);
  }

 private:
  MLA_DEVICE int after(int stage) const { return stage + 1 == tuning_.stages ? 0 : stage + 1; }

  Stages& stages_;
  const LaunchTuning& tuning_;
  uint64_t policy_;
  int current_ = -1;
  int filling_ = -1;
};
#endif

}  // namespace mla::gpu::hip
