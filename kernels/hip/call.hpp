// The parameter of the portable attention kernel.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::gpu::hip {

// The numbers of stages that a launch may choose from. They are at the end of a kernel's smem.
struct StageChoice {
  int fewest = 1;
  int most = 1;
  size_t stage_bytes = 0;
};

// The launch settings that depend on the device or the call.
struct LaunchTuning {
  int chiplets = 1;
  int stages = 1;  // see StageChoice
  // Each key is read once, so keys should not evict the plan, Q and code from L2.
  bool reads_once = false;

  // The hardware sends consecutive blocks to the chiplets in turn, and each chiplet has its own L2.
  // This renumbers blocks chiplet by chiplet, so that those which share KV also share an L2.
  MLA_INLINE int rank(int block, int blocks) const {
    const int chiplet = block % chiplets;
    return chiplet * (blocks / chiplets) + min(chiplet, blocks % chiplets) + block / chiplets;
  }
};

// Everything is in one struct, so that unhoisted_first_parameter() covers it all.
struct Call {
  Problem p;
  Schedule s;
  LaunchTuning tuning;
};

}  // namespace mla::gpu::hip
