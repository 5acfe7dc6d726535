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
  static constexpr StageChoice kStageChoice{};
  using Stages = Stage[kCount];

  MLA_DEVICE RegisterStages(Stages& stages, const LaunchTuning& /*tuning*/) : stages_(stages) {}

  MLA_DEVICE const Stage& take() const { return stages_[stored_ % kCount]; }

 protected:
  MLA_DEVICE Stage& replace() { return stages_[++stored_ % kCount]; }

 private:
  Stages& stages_;
  unsigned stored_ = 0;
};

#if MLA_NVIDIA_SCHEDULE
// Stages that a producer fills ahead of their use. A launch allocates LaunchTuning::stages of them,
// from kFewest to kMost.
template <class Stage, int kFewest, int kMost>
class StageRing {
 public:
  static constexpr bool kIsAsynchronous = true;
  static constexpr StageChoice kStageChoice{kFewest, kMost, sizeof(Stage)};
  using Stages = Stage[kMost];

  MLA_DEVICE StageRing(Stages& stages, const LaunchTuning& tuning)
      : stages_(stages), tuning_(tuning) {}

  MLA_DEVICE static void wait_for_all() { cp_async_wait<0>(); }

  MLA_DEVICE const Stage& take() { return advance(current_); }

  // Returns the tile taken last, or with `before`, the one before it.
  MLA_DEVICE const Stage& taken(bool before) const {
    return stages_[before ? (current_ == 0 ? count() : current_) - 1 : current_];
  }

 protected:
  MLA_DEVICE int count() const { return kFewest == kMost ? kMost : tuning_.stages; }
  MLA_DEVICE Stage& replace() { return advance(filled_); }

 private:
  MLA_DEVICE Stage& advance(int& stage) const {
    stage = stage + 1 == count() ? 0 : stage + 1;
    return stages_[stage];
  }

  Stages& stages_;
  const LaunchTuning& tuning_;
  int current_ = -1;
  int filled_ = -1;
};

// Stages that cp.async copies tiles straight into. With kSetsPolicy, keys that are read only once
// are the first to leave L2. That takes two registers, and some instructions for each copy.
template <class Stage, int kMost, bool kSetsPolicy>
class CopiedStages : public StageRing<Stage, 2, kMost> {
 public:
  MLA_DEVICE CopiedStages(Stage (&stages)[kMost], const LaunchTuning& tuning)
      : StageRing<Stage, 2, kMost>(stages, tuning), policy_(l2_policy(tuning.reads_once)) {}

  // The tiles whose copies are under way at once. Loading further ahead is slower.
  MLA_DEVICE int tiles_ahead() const { return this->count() == kMost ? 2 : 1; }

  // Waits for this thread's copies of the tile that take() returns next.
  MLA_DEVICE static void wait() { cp_async_wait<1>(); }

 protected:
  // wait() does not wait for the latest commit group. If only one tile is loaded ahead, that must
  // be an empty group.
  MLA_DEVICE void end_tile() const {
    cp_async_commit();
    if (tiles_ahead() == 1) cp_async_commit();
  }

  // Starts copying a chunk. Unless it is `present`, writes zeros and does not read `from`.
  MLA_DEVICE void copy(Chunk& to, const char* from, bool present) const {
    if constexpr (kSetsPolicy) {
      cp_async_chunk(smem_address(&to), from, present, policy_);
    } else {
      cp_async_chunk(smem_address(&to), from, present);
    }
  }

 private:
  uint64_t policy_;
};
#endif

}  // namespace mla::gpu::hip
