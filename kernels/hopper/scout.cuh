// Scouting for a block's first keys.
#pragma once

#include "kernels/common/scout.cuh"
#include "kernels/hopper/feed.cuh"

namespace mla::hopper {

// For the accumulators, which have nothing else to do yet.
MLA_DEVICE void scout(const Problem& p, const Schedule& s, uint64_t policy) {
  constexpr int kWarps = kSides * kGroupWarps;
  const int turn = lane_index() * kWarps + static_cast<int>(threadIdx.x / kWarpLanes);
  mla::scout(p, s, turn, [&](const char* row, int bytes) { prefetch_bytes(row, bytes, policy); });
}

}  // namespace mla::hopper
