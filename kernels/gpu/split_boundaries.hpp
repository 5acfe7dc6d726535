// How a wave finds the workers that share a work item.
#pragma once

#include "kernels/common/scheduler/combine.hpp"
#include "kernels/gpu/block_scan.hpp"

namespace mla::gpu {

// Returns the boundaries that split the same work item as `boundary`, or none if it splits none.
// Every lane of the wave must call it. It counts rather than searches, which takes one round of
// loads and stays in range whatever the plan holds.
//
// In a valid plan those boundaries are consecutive. If they are not, this raises a fault and
// returns none to all of the item's workers alike, so that none of them waits for another.
MLA_DEVICE BoundaryRange find_boundaries(const Problem& p, const Schedule& s,
                                         const SplitBoundary& boundary) {
  constexpr int kAtOnce = 5;
  int first = kPlanBoundaries;
  int last = -1;
  int count = 0;
  for (int base = 0; base < s.workers; base += kAtOnce * kWaveLanes) {
    LaneBits found[kAtOnce];
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      found[i] = lanes_where(
          s.boundary(base + i * kWaveLanes + lane_index()).splits_work_item_of(boundary));
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (found[i] == 0) continue;
      first = min(first, base + i * kWaveLanes + lowest_lane(found[i]));
      last = base + i * kWaveLanes + highest_lane(found[i]);
      count += count_bits(found[i]);
    }
  }
  if (boundary.tile == 0) return {};
  if (last - first + 1 == count) return {first, count};
  p.faults.raise(Fault::kPlan);
  return {};
}

}  // namespace mla::gpu
