// The running softmax, in base 2: logits are scores times softmax_scale * log2(e).
#pragma once

#include "kernels/common/numeric/fast_math.hpp"

namespace mla {

// An output row of fewer values does not average out the rounding of its weights to 16 bits.
inline constexpr int kMinAveragingCols = 64;

// What a head's sink, if there are any, leaves of a row's output.
MLA_INLINE float sink_factor(const float* sinks, int head, float lse2) {
  if (sinks == nullptr || lse2 == -kInfinity) return 1.0F;
  return fast_reciprocal(1.0F + fast_exp2(sinks[head] * kLog2e - lse2));
}

// An LSE as the caller wants it.
MLA_INLINE float reported_lse(float lse, bool empty_is_positive) {
  return empty_is_positive && lse == -kInfinity ? kInfinity : lse;
}

// One row's state. Weights are exp2(logit - origin()), and `sum` is their total.
struct Softmax {
  float max = -kInfinity;
  float sum = 0;

  // Zero while the row has seen nothing, because -inf - -inf is NaN.
  MLA_INLINE float origin() const { return max == -kInfinity ? 0.0F : max; }

  // Makes room for logits up to `logit`. Returns the factor for what was accumulated so far.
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

  // A NaN sum stays NaN in both, so that bad input shows.
  MLA_INLINE float normalizer() const { return sum == 0 ? 0.0F : fast_reciprocal(sum); }
  MLA_INLINE float lse2() const { return sum == 0 ? -kInfinity : max + fast_log2(sum); }
};

}  // namespace mla
