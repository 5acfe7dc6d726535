// How a ring's tiles take turns in shared memory.
#pragma once

#include "kernels/hip/call.hpp"
#include "kernels/hip/wave.hpp"

namespace mla::hip {

// For tiles that wait in registers until the ring's store(). With two stages, that need not wait
// for the waves that still read the tile before.
template <class Stage, int kCount>
class RegisterStages {
 public:
  static constexpr bool kIsAsynchronous = false;
  static constexpr bool kHasSpare = kCount > 1;
  using Stages = Stage[kCount];

  MLA_DEVICE RegisterStages(Stages& stages, const Pacing& /*pacing*/) : stages_(stages) {}

  MLA_DEVICE const Stage& take() const { return stages_[stored_ % kCount]; }

 protected:
  MLA_DEVICE Stage& replace() { return stages_[++stored_ % kCount]; }

 private:
  Stages& stages_;
  unsigned stored_ = 0;
};

// One in use, one being fetched and a spare. Fetching further ahead is no faster.
inline constexpr int kMostStages = 3;

#if MLA_GPU_CUDA
// For tiles that are copied straight to shared memory. A launch has room for only Pacing::stages.
template <class Stage>
class CopiedStages {
 public:
  static constexpr bool kIsAsynchronous = true;
  using Stages = Stage[kMostStages];

  MLA_DEVICE CopiedStages(Stages& stages, const Pacing& pacing)
      : stages_(stages), pacing_(pacing) {}

  // Whether a tile may still be read after the next one has arrived.
  MLA_DEVICE bool has_spare_stage() const { return pacing_.stages == kMostStages; }

  // For this thread's part of the next tile to take.
  MLA_DEVICE static void wait() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

  MLA_DEVICE const Stage& take() {
    current_ = after(current_);
    return stages_[current_];
  }

  // The tile taken last, or with a spare stage the one before.
  MLA_DEVICE const Stage& taken(bool before) const {
    return stages_[before ? (current_ == 0 ? pacing_.stages : current_) - 1 : current_];
  }

 protected:
  MLA_DEVICE Stage& filling() const { return stages_[filling_]; }
  MLA_DEVICE void start_tile() { filling_ = after(filling_); }
  MLA_DEVICE static void end_tile() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  // Copies zeros, without reading, unless the chunk is `present`.
  MLA_DEVICE static void copy(Chunk& to, const char* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     static_cast<uint32_t>(__cvta_generic_to_shared(&to))),
                 "l"(from), "r"(present ? 16 : 0));
  }

 private:
  MLA_DEVICE int after(int stage) const { return stage + 1 == pacing_.stages ? 0 : stage + 1; }

  Stages& stages_;
  const Pacing& pacing_;
  int current_ = -1;
  int filling_ = -1;
};
#endif

}  // namespace mla::hip
