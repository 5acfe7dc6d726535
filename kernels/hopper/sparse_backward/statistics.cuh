// The first launch of hopper_sparse_backward: each head's statistics, and the bounds of the keys'
// sums. A warpgroup has 64 heads. One barrier publishes the heads' parts of the bound.
#pragma once

#include "kernels/hopper/row_sums.cuh"
#include "kernels/hopper/sparse_backward/pipeline.cuh"

namespace mla::gpu::hopper::sparse_backward {

// Returns the largest magnitude in a bf16 row, which the row's four lanes share out.
MLA_DEVICE float largest_in(const char* row, int width) {
  uint32_t bits = 0;
  MLA_UNROLL_TWICE
  for (int chunk = lane_index() % 4; chunk < width / kChunkValues; chunk += 4) {
    const Chunk pairs = reinterpret_cast<const Chunk*>(row)[chunk];
    MLA_UNROLL
    for (const uint32_t pair : pairs.at)
      bits = max(bits, max(pair << 16 & 0x7fff0000U, pair & 0x7fff0000U));
  }
  return bit_cast<float>(max_among<4>(4, bits));
}

// A key's bound holds for a P of 1 in every head, which is far above its usual terms. It is stored
// times `bound_factor`, which gives the sums a finer unit and leaves them room for fewer terms.
MLA_DEVICE void find_statistics(const AttentionBackward& b, const WorkItem& item,
                                float bound_factor) {
  const Problem& p = b.p;
  StageStream stream(item.tiles(), item.slices(), [&](Stage& stage, int tile, int slice) {
    MLA_UNROLL
    for (const Array array : {kQ, kDOut, kK}) item.copy(stage[array], array, tile, slice);
  });
  RowSums sums[2];
  float largest_dp[2] = {};
  MLA_NO_UNROLL
  for (int tile = 0; tile < item.tiles(); ++tile) {
    PairProducts products;
    products.multiply<false>(stream, item.slices());
    MLA_UNROLL
    for (int box = 0; box < kSide / kAtomCols; ++box) {
      const char* const* keys = smem().keys + tile * kSide + box * kAtomCols + lane_index();
      const uint64_t present = __ballot_sync(kAllLanes, keys[0] != nullptr) |
                               uint64_t{__ballot_sync(kAllLanes, keys[kWarpLanes] != nullptr)}
                                   << kWarpLanes;
      if (present == ~uint64_t{0}) continue;
      products.scores.hide(0, box, present);
      products.scores.hide(1, box, present);
    }
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      sums[half].add(products.scores, products.dp, half, p.scale_log2);
      largest_dp[half] =
          fmaxf(largest_dp[half],
                max_of<kSide / 4>([&](int i) { return fabsf(products.dp.at(half, i)); }));
    }
  }

  reduce_rows(largest_dp, [](float x, float y) { return fmaxf(x, y); });
  MLA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const bool exists = own_row(half) < item.heads();
    const RowIndex at = item.locate(exists ? own_row(half) : 0);
    const RowFactors::Mean mean = sums[half].finish(b, at, exists).mean;
    const float d_score =
        (largest_dp[half] + fabsf(mean.dp) + fabsf(mean.shift)) * p.scale_log2 * kLn2;
    const float bound =
        fmaf(d_score, largest_in(p.q.latent.row(at), p.d_qk), largest_in(b.d_out.row(at), p.d_v));
    if (lane_column() == 0) smem().bounds[own_row(half)] = exists ? bound : 0;
  }
  __syncthreads();
  float bound = 0;
  for (const float own : smem().bounds) bound += own;
  MLA_UNROLL_TWICE
  for (int key = thread_index(); key < item.tiles() * kSide; key += kThreads) {
    if (const int64_t row = item.sums_row(key); row >= 0)
      atomicMax(b.sums.bound(row, KeySums::kKey), magnitude_bits(bound * bound_factor));
  }
}

}  // namespace mla::gpu::hopper::sparse_backward
