// How a wave finds the workers that share a unit.
#pragma once

#include "kernels/common/merge.hpp"
#include "kernels/hip/wave.hpp"

namespace mla::hip {

// The cuts that divide the same unit as `cut`, which is number `index`; none if it divides none.
// Counting rather than searching takes one trip to memory, and stays in range whatever the plan.
// For a whole wave.
MLA_DEVICE CutRange find_cuts(const Schedule& s, const Cut& cut, int index) {
  constexpr int kAtOnce = 5;
  int both = 0;  // the unit's cuts, plus kPlanCuts for each of those before this one
  for (int first = 0; first < s.workers; first += kAtOnce * kWaveLanes) {
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int other = first + i * kWaveLanes + lane_index();
      if (s.cut(other).divides_unit_of(cut)) both += other < index ? kPlanCuts + 1 : 1;
    }
  }
  auto sum = static_cast<float>(both);
  MLA_UNROLL
  for (int mask = 1; mask < kWaveLanes; mask *= 2) sum += shuffle_xor(sum, mask);
  both = static_cast<int>(sum);
  return {index - both / kPlanCuts, cut.tile > 0 ? both % kPlanCuts : 0};
}

}  // namespace mla::hip
