// The first sweep of a backward pass: a row's softmax, and the sum of its weights times dP.
#pragma once

#include "kernels/gpu/sm90/accumulator.cuh"
#include "kernels/ops/backward/attention.hpp"

namespace mla::gpu::hopper {

// One lane's share of a row. dP is summed relative to that of the leading key. That key's dS is the
// difference between its dP and the mean, which a plain float sum would round away.
struct RowSums {
  float top = -kInfinity;  // the largest score
  float pivot = 0;         // the dP of the key that has it
  float weights = 0;
  float weighted = 0;  // the sum of weight * (dP - pivot)

  // Adds a tile. Hidden keys have a score of -infinity, and a finite dP.
  template <int kKeys>
  MLA_DEVICE void add(Accumulator<kKeys>& scores, Accumulator<kKeys>& dp, int half,
                      float scale_log2) {
    constexpr int kCount = Accumulator<kKeys>::kPerRow;
    const float own_top = max_of<kCount>([&](int i) { return scores.at(half, i); });
    if (own_top > top) {
      float own_pivot = 0;
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i)
        own_pivot = scores.at(half, i) == own_top ? dp.at(half, i) : own_pivot;
      move_to(own_top, own_pivot, scale_log2);
    }
    const float origin = top == -kInfinity ? 0 : top;
    float own_weights = 0;
    float own_weighted = 0;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float weight = fast_exp2((scores.at(half, i) - origin) * scale_log2);
      own_weights += weight;
      own_weighted = fmaf(weight, dp.at(half, i) - pivot, own_weighted);
    }
    weights += own_weights;
    weighted += own_weighted;
  }

  // Ends the row `at`, and returns its factors. Every lane of the warp must call it. The first lane
  // of a row that `exists` stores them.
  MLA_DEVICE RowFactors finish(const AttentionBackward& b, RowIndex at, bool exists) {
    reduce(b.p.scale_log2);
    if (!exists) return {};
    const float top2 = rounded_logit(top, b.p.scale_log2);
    const RowGradient row = b.finish_row(at, top2, weights, double{weights} * pivot + weighted);
    const RowFactors factors = RowFactors::of(row, top, top2);
    if (lane_column() == 0) {
      b.row(at).d_sink = row.d_sink;
      b.factors[b.row_number(at)] = b.is_fast ? factors.folded(b.p.scale_log2) : factors;
    }
    return factors;
  }

 private:
  // Leaves the sums of the whole row in each of its four lanes.
  MLA_DEVICE void reduce(float scale_log2) {
    MLA_UNROLL
    for (int mask = 1; mask < 4; mask *= 2) {
      const float other_top = shuffle_xor(top, mask);
      const float other_pivot = shuffle_xor(pivot, mask);
      if (other_top > top || (other_top == top && other_pivot > pivot))
        move_to(other_top, other_pivot, scale_log2);
      weights += shuffle_xor(weights, mask);
      weighted += shuffle_xor(weighted, mask);
    }
  }

  MLA_DEVICE void move_to(float new_top, float new_pivot, float scale_log2) {
    const float factor = new_top == top ? 1 : fast_exp2((top - new_top) * scale_log2);
    weighted = fmaf(weights, pivot - new_pivot, weighted) * factor;
    weights *= factor;
    top = new_top;
    pivot = new_pivot;
  }
};

}  // namespace mla::gpu::hopper
