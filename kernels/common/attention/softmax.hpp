// The exact online softmax, and the LSE and sink arithmetic of every kernel. All is in base 2:
// logits are scores times softmax_scale * log2(e).
#pragma once

#include "kernels/common/numeric/fast_math.hpp"

namespace mla {

// An output row with fewer columns than this does not average out the rounding of its weights to 16
// bits, so kernels keep the weights exact for it.
inline constexpr int kMinAveragingCols = 64;

// Returns the factor by which a head's attention sink shrinks a row's output, or 1 if there are no
// sinks.
MLA_INLINE float sink_factor(const float* sinks, int head, float lse2) {
  if (sinks == nullptr || lse2 == -kInfinity) return 1.0F;
  return fast_reciprocal(1.0F + fast_exp2(sinks[head] * kLog2e - lse2));
}

// Returns an LSE as the caller wants it: that of a row with no keys may have to be +infinity.
MLA_INLINE float reported_lse(float lse, bool empty_is_positive) {
  return empty_is_positive && lse == -kInfinity ? kInfinity : lse;
}

// One row's state. Weights are exp2(logit - origin()), and `sum` is their total.
struct Softmax {
  float max = -kInfinity;
  float sum = 0;

  // The value subtracted from logits. It is 0 while the row has seen no key, because -inf - -inf is
  // NaN.
  MLA_INLINE float origin() const { return max == -kInfinity ? 0.0F : max; }

  // Raises the running maximum to cover `logit`. Returns the rescale factor for what was
  // accumulated so far.
  MLA_INLINE float raise_max(float logit) {
    const float before = max;
    max = fmaxf(max, logit);
    const float factor = fast_exp2(before - origin());
    sum *= factor;
    return factor;
  }

  // Adds one logit, already covered by raise_max, and returns its weight.
  MLA_INLINE float add(float logit) {
    const float weight = fast_exp2(logit - origin());
    sum += weight;
    return weight;
  }

  // Both of these pass a NaN sum on, so that bad input shows in the result.
  MLA_INLINE float normalizer() const { return sum == 0 ? 0.0F : fast_reciprocal(sum); }
  MLA_INLINE float lse2() const { return sum == 0 ? -kInfinity : max + fast_log2(sum); }
};

}  // namespace mla
