// Ballots and prefix sums over the lanes of a wave and the threads of a block.
#pragma once

#include <type_traits>

#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

using LaneBits = std::conditional_t<kWaveLanes == 64, uint64_t, uint32_t>;

MLA_DEVICE LaneBits lanes_where(bool condition) {
#if MLA_GPU_CUDA
  return __ballot_sync(kAllLanes, condition ? 1 : 0);
#else
  return static_cast<LaneBits>(ballot(condition));
#endif
}

MLA_DEVICE int count_bits(LaneBits bits) {
#if MLA_GPU_CUDA
  return __popc(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// Returns the first lane whose bit is set. At least one must be.
MLA_DEVICE int lowest_lane(LaneBits bits) { return count_bits(~bits & (bits - 1)); }

MLA_DEVICE int highest_lane(LaneBits bits) {
#if MLA_GPU_CUDA
  return 31 - __clz(static_cast<int>(bits));
#else
  return 63 - __builtin_clzll(bits);
#endif
}

struct Prefix {
  int before;  // the sum over the earlier lanes or threads
  int total;
};

MLA_DEVICE Prefix sum_lanes(int value) {
  Prefix sum{0, value};
  MLA_UNROLL
  for (int mask = 1; mask < kWaveLanes; mask *= 2) {
    const int other = shuffle_xor(sum.total, mask);
    sum.before += (lane_index() & mask) != 0 ? other : 0;
    sum.total += other;
  }
  return sum;
}

MLA_DEVICE int sum_over_wave(int value) {
#if MLA_GPU_CUDA
  return __reduce_add_sync(kAllLanes, value);
#else
  return sum_lanes(value).total;
#endif
}

// A prefix sum over a block, whose state is in smem. sum() contains a barrier, and another barrier
// must separate two calls.
template <int kThreads>
class BlockScan {
 public:
  MLA_DEVICE Prefix sum(int value) {
    const Prefix lanes = sum_lanes(value);
    const int wave = thread_index() / kWaveLanes;
    if (lane_index() == 0) waves_[wave] = lanes.total;
    __syncthreads();
    const int own = lane_index() < kWaves ? waves_[lane_index()] : 0;
    return {sum_over_wave(lane_index() < wave ? own : 0) + lanes.before, sum_over_wave(own)};
  }

 private:
  static constexpr int kWaves = kThreads / kWaveLanes;
  static_assert(kWaves <= kWaveLanes, "a lane reads one wave's sum");

  int waves_[kWaves];
};

}  // namespace mla::gpu
