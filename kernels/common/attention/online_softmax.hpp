// The online softmax of the GPU mainloops, which round their weights to 16 bits for P V.
//
// A weight is exp2(logit - reference). Any reference gives the same softmax, so a row keeps its
// reference while the weights fit their type, and most tiles need no reduction and no rescale.
//
// - bf16 has the range of a float. Its reference is an earlier maximum, which only rises.
// - fp16 spans only 2^30, while a trained model's first key can lead the others by 2^29 and have a
//   value near zero. So its reference also falls, and the float accumulators carry the range.
#pragma once

#include <type_traits>

#include "kernels/common/attention/softmax.hpp"
#include "kernels/common/numeric/numbers.hpp"

namespace mla {

// The smallest factor from a score to a logit. It is not 0, because a masked score is -infinity,
// which times 0 is NaN.
inline constexpr float kMinLogitScale = 0x1p-120F;

// Mainloops compute score * scale - reference as one FMA, which leaves the rounding error of the
// reference in the exponent. Below this magnitude that error is at most 1/16, and harmless. From it
// on, logits must be rounded before the reference is subtracted, so that equal ones cancel.
inline constexpr float kHugeLogit = 0x1p20F;

MLA_INLINE bool is_huge(float logit) { return fabsf(logit) >= kHugeLogit; }

// score * scale, which the compiler cannot fuse with a later subtraction.
MLA_DEVICE float rounded_logit(float score, float scale) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(score, scale);
#elif defined(__HIP_DEVICE_COMPILE__)
#pragma clang fp contract(off)
  return score * scale;
#else
  return fmaf(score, scale, -0.0F);
#endif
}

// A summary of one row's logits in one KV tile, whose keys are shared out among a few threads or
// warps. It is -infinity where all keys are masked.
struct TileLogits {
  float max;
  float bulk;  // the least of the shares' maxima, which one leading key does not raise
};

// When a row's reference moves, and where to. With kFlushesSubnormals, the matrix instruction takes
// fp16 subnormals as zero, so the weights stay at the top of the range.
template <class Weight, bool kFlushesSubnormals = false>
struct RescaleRule {
  static constexpr bool kFalls = std::is_same_v<Weight, Fp16>;

  // The range of exponents in which a tile needs no rescale: its maximum must not pass the ceiling,
  // nor with fp16 its bulk the floor. An fp16 weight may yet be multiplied by up to 2.
  static constexpr float kCeiling = kFalls ? 14.5F : 12;
  static constexpr float kFloor = kFlushesSubnormals ? 2 : -8;

  // In the next three functions, `row_max` is the row's largest logit so far. Only the fp16 rule
  // reads it.
  MLA_DEVICE static bool can_fall(float reference, float row_max) {
    return kFalls && reference > row_max - kDeepestFall;
  }

  MLA_DEVICE static bool is_outside(TileLogits tile, float reference, float row_max,
                                    float ceiling = kCeiling) {
    return tile.max - reference > ceiling ||
           (tile.bulk - reference < kFloor && can_fall(reference, row_max));
  }

  // Returns the reference to use for a tile. `row_max` must already include that tile.
  MLA_DEVICE static float next_reference(TileLogits tile, float reference, float row_max,
                                         float ceiling = kCeiling) {
    if (!is_outside(tile, reference, row_max, ceiling)) return reference;
    if (!kFalls || is_huge(tile.max)) return fmaxf(reference, tile.max);
    // The exponent of the tile's largest weight is a whole number, so that the weight is exact.
    const float top = clamp(floorf(tile.max - tile.bulk) + kBulkExponent, +kMinTop, +kMaxTop);
    return fmaxf(tile.max - top, row_max - kDeepestFall);
  }

 private:
  // A new reference leaves room on both sides of the bulk, unless a leading key needs that room.
  static constexpr float kBulkExponent = kFloor + 8;
  static constexpr float kMaxTop = 14;
  static constexpr float kMinTop = min(kFloor + 12, +kMaxTop);
  // This keeps the accumulators finite. Keys up to 2^68 below a row's maximum keep full precision.
  static constexpr float kDeepestFall = 54;
};

// One row's state, in a thread that holds a share of the row's scores.
template <class Rule>
struct OnlineSoftmax {
  float reference = -kInfinity;  // the same in all of the row's threads
  float sum = 0;                 // of this thread's weights
  float max_logit = -kInfinity;  // the largest that observe() or advance() was given

  // The cheap test of a tile, from the thread's own largest logit. Returns whether the row may need
  // advance() or centering.
  MLA_DEVICE bool observe(float own_max) {
    max_logit = fmaxf(max_logit, own_max);
    return Rule::is_outside({own_max, own_max}, reference, max_logit) || is_huge(reference);
  }

  // Moves the reference as the rule asks. `row_max` is the largest logit that any of the row's
  // threads has seen. Returns what move_reference() does.
  MLA_DEVICE float advance(TileLogits tile, float row_max, float ceiling = Rule::kCeiling) {
    max_logit = row_max;
    return move_reference(Rule::next_reference(tile, reference, row_max, ceiling));
  }

  // Returns the factor for what was accumulated so far.
  MLA_DEVICE float move_reference(float next) {
    const float factor = next == reference ? 1.0F : fast_exp2(reference - next);
    reference = next;
    sum *= factor;
    return factor;
  }

  // While this holds, every score must go through centered() before its weight is taken.
  MLA_DEVICE bool needs_centering() const { return is_huge(reference) && reference > -kInfinity; }

  // A score less the reference, still in the unit of scores.
  MLA_DEVICE float centered(float score, float scale) const {
    return (rounded_logit(score, scale) - reference) * fast_reciprocal(scale);
  }

  // What is left to subtract from score * scale. It is 0 for centered scores, and for a row that
  // has seen no key, since -infinity cannot be subtracted from itself.
  MLA_DEVICE float origin() const { return is_huge(reference) ? 0.0F : reference; }

  // Returns a score's weight, and adds it to the sum.
  MLA_DEVICE float add(float score, float scale) {
    const float weight = fast_exp2(fmaf(score, scale, -origin()));
    sum += weight;
    return weight;
  }
};

}  // namespace mla
