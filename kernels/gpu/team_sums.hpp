// Adding up dot products whose columns are divided among adjacent lanes.
#pragma once

#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

// Each of kLanes adjacent lanes has a part of kLanes sums. Lane i of those returns the whole of sum
// i. In each round a lane keeps half of its sums, and gives the other half to its partner.
template <int kLanes>
MLA_DEVICE float sum_transposed(float (&sums)[kLanes]) {
  MLA_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool keeps_upper = (thread_index() % kLanes & half) != 0;
    MLA_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      if (i >= half) continue;
      const float lower = sums[i];
      const float upper = sums[i + half];
      sums[i] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, half);
    }
  }
  return sums[0];
}

}  // namespace mla::gpu
