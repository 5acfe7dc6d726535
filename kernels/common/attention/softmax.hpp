// The exact online softmax, and the LSE and sink arithmetic of every kernel. A name that ends
// in 2 is in base 2, where a logit is a score times softmax_scale * log2(e).
#pragma once

#include "kernels/common/numeric/fast_math.hpp"

namespace mla {

// An output row with fewer columns than this does not average out the rounding of its weights to 16
// bits, so kernels keep the weights exact for it.
inline constexpr int kMinAveragingCols = 64;

// Returns cap2 * tanh(logit2 / cap2), for a float or a vector of them. `exp2` is called with no
// positive number.
template <class Real, class Exp2>
MLA_INLINE Real soft_capped(Real logit2, float cap2, Exp2 exp2) {
  // Below this the exponential form would cancel, and the series is right to 3e-7.
  constexpr float kSeriesEnd = 0.35F;
  const Real x = logit2 / cap2;
  const Real magnitude = x < 0.0F ? -x : x;
  const Real s = x * x;
  const Real near =
      logit2 * (1.0F + s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835)))));
  const Real decay = exp2(magnitude * (-2 * kLog2e));
  const Real far = cap2 * (1.0F - decay) / (1.0F + decay);
  return magnitude < kSeriesEnd ? near : (x < 0.0F ? -far : far);
}

// Returns a head's attention sink as a logit in base 2, which is -infinity if there are no sinks.
MLA_INLINE float sink_logit(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] * kLog2e : -kInfinity;
}

// Returns the factor by which a sink shrinks a row's output.
MLA_INLINE float sink_factor(float sink2, float lse2) {
  if (sink2 == -kInfinity || lse2 == -kInfinity) return 1.0F;
  return fast_reciprocal(1.0F + fast_exp2(sink2 - lse2));
}

// Returns an LSE as the caller wants it: that of a row with no keys may have to be +infinity.
MLA_INLINE float reported_lse(float lse, bool empty_is_positive) {
  return empty_is_positive && lse == -kInfinity ? kInfinity : lse;
}

// What an epilogue needs of a row's softmax.
struct alignas(8) RowEnd {
  float normalizer;  // the factor from the accumulated output to the result
  float lse2;
};

// One row's state. A split-KV combine is the same update, with each part's LSE as a logit. Logits
// are in base 2, or with kIsNatural in base e, in which an LSE passes through mla_merge unrounded.
template <bool kIsNatural>
struct BasicSoftmax {
  float max = -kInfinity;
  float sum = 0;  // of the weights, which are exp(logit - max)

  // Raises the running maximum to cover `logit`. Returns the rescale factor for what was
  // accumulated so far.
  MLA_INLINE float raise_max(float logit) {
    const float before = max;
    max = fmaxf(max, logit);
    const float factor = weight_of(before);
    sum *= factor;
    return factor;
  }

  // Adds one logit, already covered by raise_max, and returns its weight.
  MLA_INLINE float add(float logit) {
    const float weight = weight_of(logit);
    sum += weight;
    return weight;
  }

  // In the base of the logits. This and finish() pass a NaN sum on, so that bad input shows.
  MLA_INLINE float lse() const {
    return sum == 0 ? -kInfinity : max + fast_log2(sum) * (kIsNatural ? kLn2 : 1);
  }

  // `multiplied` is the sum of the weights as they went into P V, where they may have been rounded.
  MLA_INLINE RowEnd finish(float sink2, float multiplied) const {
    const float lse2 = lse() * kToBase2;
    return {(multiplied == 0 ? 0.0F : fast_reciprocal(multiplied)) * sink_factor(sink2, lse2),
            lse2};
  }
  MLA_INLINE RowEnd finish(float sink2 = -kInfinity) const { return finish(sink2, sum); }

 private:
  static constexpr float kToBase2 = kIsNatural ? kLog2e : 1;

  // Nothing is subtracted while the row has seen no key, because -inf - -inf is NaN.
  MLA_INLINE float weight_of(float logit) const {
    return fast_exp2((logit - (max == -kInfinity ? 0.0F : max)) * kToBase2);
  }
};
using Softmax = BasicSoftmax<false>;

}  // namespace mla
