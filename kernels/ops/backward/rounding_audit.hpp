// The check that keeps the fast backward mode within the accuracy limit.
//
// That mode takes a row's sum of P * dP from the rounded output, and rounds dS once. Both leave an
// error in the row's sum of dS of about one rounding of each term of d_out . out. It reaches d_q
// times a weighted mean of the keys, and d_k times the query. That is harmless unless the true
// gradients nearly cancel, as where one key leads a row or where keys or values share a large mean.
//
// So after the fast passes, a sample of rows gives an upper estimate of those errors beside the
// gradients themselves. If either is too large, the default passes compute the gradients again.
#pragma once

#include "kernels/common/numeric/math.hpp"

namespace mla {

// Sums over the sampled rows, weighted so that they stand for all rows. Each is of squared norms.
struct RoundingAudit {
  float terms;           // of d_out * out
  float weighted_terms;  // the same, times the squared norm of the row's query
  float d_q;
  float d_k;
  float keys;       // of the keys that have a gradient
  float key_count;  // how many those are

  // Both estimates count roundings of the result. The three roundings that make up the error then
  // add at most 6.6e-3 in bf16. A sum that is NaN or empty fails.
  MLA_INLINE bool passes(float softmax_scale) const {
    constexpr float kMostRoundings = 2.25F;
    const float room = kMostRoundings / softmax_scale;
    return terms * (keys / key_count) < room * room * d_q && weighted_terms < room * room * d_k &&
           d_q + d_k < kInfinity;
  }
};

// Whether a launch of the default passes has work to do. It has none if it follows fast passes
// whose audit has passed.
struct AuditGate {
  const RoundingAudit* audit = nullptr;  // null unless the launch follows fast passes
  float softmax_scale = 0;

  MLA_INLINE bool is_open() const { return audit == nullptr || !audit->passes(softmax_scale); }
};

}  // namespace mla
