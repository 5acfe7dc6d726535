// The statistics of a fast backward pass, which come from the forward call's output and LSE.
#pragma once

#include "kernels/gpu/sm90/ptx.cuh"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/ops/backward/attention.hpp"

namespace mla::gpu::hopper {

// A step for ForEachItem. A row's sum of P * dP is the product of d_out and its output. An item is
// one of the kRowLanes adjacent lanes that share a row.
struct ReadStatistics {
  static constexpr int kRowLanes = 4;

  AttentionBackward b;
  RowOrder order;

  // d_sinks is float32, and the rounded output would leave it too few digits.
  static bool suffices(const AttentionBackward& b) {
    return b.is_fast && b.p.lse.data != nullptr && b.d_sinks == nullptr;
  }

  int64_t count() const { return round_up<int64_t>(int64_t{order.count} * kRowLanes, kWarpLanes); }

  MLA_DEVICE void operator()(int64_t index) const {
    const Problem& p = b.p;
    const auto row = static_cast<int>(index / kRowLanes);
    const bool exists = row < order.count && p.queries.owner_of(order.token(row), p.batch) >= 0;
    const RowIndex at = order.locate(row);
    const auto* out = reinterpret_cast<const Chunk*>(p.out.row(at));
    const auto* d_out = reinterpret_cast<const Chunk*>(b.d_out.row(at));
    float product = 0;
    const auto add = [&]<class T>(T) {
      MLA_UNROLL_TWICE
      for (int chunk = lane_index() % kRowLanes; exists && chunk < p.d_v / kChunkValues;
           chunk += kRowLanes) {
        const Chunk values = out[chunk];
        const Chunk factors = d_out[chunk];
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i)
          product = fmaf(PairsOf<T>::decode_pair(values.at[i / 2]).at[i % 2],
                         PairsOf<T>::decode_pair(factors.at[i / 2]).at[i % 2], product);
      }
    };
    p.format == Format::kFp16 ? add(Fp16()) : add(Bf16());
    product = sum_over_lanes<kRowLanes>(product);
    if (!exists || lane_index() % kRowLanes != 0) return;
    const float lse2 = *reinterpret_cast<const float*>(p.lse.row(at)) * kLog2e;
    const float kept = sink_factor(sink_logit(p.sinks, at.head), lse2);
    const RowGradient own =
        b.finish_row(at, lse2, fabsf(lse2) == kInfinity ? 0 : 1, kept > 0 ? product / kept : 0);
    b.factors[row] = RowFactors::of(own, 0, 0).folded(p.scale_log2);
  }
};

}  // namespace mla::gpu::hopper
