// What a launch of the attention kernel is given.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::gpu::hip {

// How it is fitted to the device.
struct LaunchTuning {
  int chiplets = 1;
  int stages = 2;           // of tiles in shared memory, for asynchronous copies
  bool reads_once = false;  // so keys should not push the plan, the queries and code out of L2

  MLA_INLINE int tiles_ahead() const { return stages > 3 ? 2 : 1; }

  // Consecutive blocks go to the chiplets in turn, and each chiplet has its own L2. This numbers
  // them chiplet by chiplet instead, so that a gang's keys come from memory once.
  MLA_INLINE int rank(int block, int blocks) const {
    const int chiplet = block % chiplets;
    return chiplet * (blocks / chiplets) + min(chiplet, blocks % chiplets) + block / chiplets;
  }
};

// One parameter, for unhoisted_first_parameter().
struct Call {
  Problem p;
  Schedule s;
  LaunchTuning tuning;
};

}  // namespace mla::gpu::hip
