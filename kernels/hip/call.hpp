// The parameter of the portable attention kernel.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::gpu::hip {

// The launch settings that depend on the device or the call.
struct LaunchTuning {
  int chiplets = 1;
  int stages = 2;  // pipeline stages in smem, for asynchronous copies
  // Each key is read once, so keys should not evict the plan, Q and code from L2.
  bool reads_once = false;

  MLA_INLINE int tiles_ahead() const { return stages > 3 ? 2 : 1; }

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
