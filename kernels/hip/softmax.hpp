// The portable kernel's online softmax: from a KV tile's scores to its probabilities P.
#pragma once

#include "kernels/common/attention/online_softmax.hpp"
#include "kernels/common/scheduler/split.hpp"
#include "kernels/hip/tile.hpp"

namespace mla::gpu::hip {

using Scores = Sum[kScoreSums];
using LineWeights = float[kLaneKeys];

MLA_DEVICE float& score_at(Scores& scores, int line, int key) {
  return scores[key / kLaneCols].rows[line].at[key % kLaneCols];
}

template <int kLines, class Visit>
MLA_DEVICE void for_each_key(Visit visit) {
  MLA_UNROLL
  for (int i = 0; i < kLines * kLaneKeys; ++i) visit(i / kLaneKeys, i % kLaneKeys);
}

// Initializes the scores from `key_masks`, which holds 0 for each key of the tile that is present
// and -infinity for the rest.
template <int kLines = kLaneLines>
MLA_DEVICE void start_scores(Scores& scores, const float* key_masks) {
  const auto* aligned = static_cast<const float*>(__builtin_assume_aligned(key_masks, kChunkBytes));
  for_each_key<kLines>([&](int line, int key) MLA_INLINE_LAMBDA {
    score_at(scores, line, key) = aligned[key_of(key)];
  });
}

// scores += terms * factor(key)
template <class Factor>
MLA_DEVICE void add_scaled(Scores& scores, Scores& terms, Factor factor) {
  for_each_key<kLaneLines>([&](int line, int key) MLA_INLINE_LAMBDA {
    score_at(scores, line, key) += score_at(terms, line, key) * factor(key_of(key));
  });
}

MLA_DEVICE void hide_unseen(LineWeights& scores, const RowView& view, int first_key) {
  const auto seen = static_cast<uint32_t>(view.seen(first_key)) >> key_of(0);
  MLA_UNROLL
  for (int i = 0; i < kLaneKeys; ++i) {
    if ((seen >> (key_of(i) - key_of(0)) & 1U) == 0) scores[i] = -kInfinity;
  }
}

// Rounds two weights to T. Most AMD GPUs have no conversion to bf16, so there it rounds halves up.
// Ties do not matter for a weight, and a NaN shows in the row's sum.
template <class T>
MLA_DEVICE uint32_t encode_weights(float low, float high) {
  if constexpr (MLA_GPU_CUDA || !std::is_same_v<T, Bf16>) return T::encode_pair(low, high);
#if MLA_CDNA >= 4 && defined(__HIP_DEVICE_COMPILE__)
  using Floats = float __attribute__((vector_size(8)));
  using Pair = __bf16 __attribute__((vector_size(4)));
  return bit_cast<uint32_t>(__builtin_convertvector(Floats{low, high}, Pair));
#else
  constexpr uint32_t kHalf = 0x8000;
  return zip_halves(bit_cast<uint32_t>(low) + kHalf, bit_cast<uint32_t>(high) + kHalf, true);
#endif
}

// Returns the word of an operand that holds keys `key` and `key + 1`.
MLA_DEVICE uint32_t& pair_at(Operand& operand, int line, int key) {
  return operand.lines[line][key / kChunkValues].at[key % kChunkValues / 2];
}

// Reads the residues of the lane's keys for the group of column `col`.
MLA_DEVICE void read_residues(const Residues& all, int col, LineWeights& residues) {
  MLA_UNROLL
  for (int key = 0; key < kLaneKeys; ++key) residues[key] = all.at[col / kResidueCols][key_of(key)];
}

// Multiplies weights by their keys' residues, and gives each product as the sum of two 16-bit
// terms, which is nearly exact. One term would round differently in each group of columns, and no
// single row sum could normalize them all.
template <class T>
MLA_DEVICE void two_term_weights(const LineWeights (&weights)[kLaneLines],
                                 const LineWeights& residues, Operand (&terms)[2]) {
  for_each_key<kLaneLines>([&](int line, int key) MLA_INLINE_LAMBDA {
    if (key % 2 != 0) return;
    const float low = weights[line][key] * residues[key];
    const float high = weights[line][key + 1] * residues[key + 1];
    const uint32_t pair = encode_weights<T>(low, high);
    pair_at(terms[0], line, key) = pair;
    pair_at(terms[1], line, key) = encode_weights<T>(low - T::decode(static_cast<uint16_t>(pair)),
                                                     high - T::decode(pair >> 16));
  });
}

struct Logits {
  float scale;    // the factor from a score to a logit in base 2
  float ceiling;  // the rescale ceiling with bf16 weights; at 0, a row's reference is its max logit

  MLA_DEVICE Logits(const Problem& p, float scale_log2)
      : scale(scale_log2),
        ceiling(p.max_logits.data != nullptr ? 0 : RescaleRule<Bf16>::kCeiling) {}
};

template <class T, int kLines>
class LaneSoftmax {
 public:
  using Weights = LineWeights[kLines];

  // Turns masked scores into probabilities. If any row's reference moves, calls `rescale` with each
  // line and the factor for its accumulators.
  template <class Rescale>
  MLA_DEVICE void apply_softmax(Weights& scores, Logits logits, Rescale rescale) {
    float tops[kLines];
    bool passes = false;
    MLA_UNROLL
    for (int line = 0; line < kLines; ++line) {
      tops[line] = -kInfinity;
      MLA_UNROLL
      for (const float score : scores[line]) tops[line] = fmaxf(tops[line], score);
      passes |= rows_[line].check(tops[line], logits);
    }
    if (any_lane(passes)) [[unlikely]] {
      MLA_UNROLL
      for (int line = 0; line < kLines; ++line) {
        Row& row = rows_[line];
        const float factor = row.move_reference(tops[line], logits);
        multiplied_.rows[line].at[0] *= factor;
        rescale(line, factor);
        if (!row.softmax.needs_centering()) continue;
        MLA_UNROLL
        for (float& score : scores[line]) score = row.softmax.centered(score, logits.scale);
      }
    }
    MLA_UNROLL
    for (int line = 0; line < kLines; ++line) {
      Two sum{};
      MLA_UNROLL
      for (int key = 0; key < kLaneKeys; key += 2) {
        const Two logit =
            shifted({scores[line][key], scores[line][key + 1]}, logits.scale, rows_[line].origin());
        scores[line][key] = fast_exp2(logit[0]);
        scores[line][key + 1] = fast_exp2(logit[1]);
        const Two weights{scores[line][key], scores[line][key + 1]};
        sum = key == 0 ? weights : sum + weights;
      }
      rows_[line].softmax.sum += sum[0] + sum[1];
    }
  }

  // Rounds the weights to a P operand, and sums the rounded weights by a product with ones. O is
  // normalized by that sum, since a row's largest weight is seldom exactly 1 and its rounding would
  // otherwise show.
  MLA_DEVICE Operand to_operand(const Weights& weights) {
    Operand operand;
    Operand ones;
    for_each_key<kLaneLines>([&](int line, int key) MLA_INLINE_LAMBDA {
      if (key % 2 != 0) return;
      const LineWeights& own = weights[line % kLines];
      pair_at(operand, line, key) = encode_weights<T>(own[key], own[key + 1]);
      pair_at(ones, line, key) = std::is_same_v<T, Bf16> ? 0x3f803f80 : 0x3c003c00;
    });
    if constexpr (MLA_GPU_CUDA) {
      // Only the first column is kept, so that the others take no registers between tiles.
      Sum counted = {};
      MLA_UNROLL
      for (int line = 0; line < kLines; ++line)
        counted.rows[line].at[0] = multiplied_.rows[line].at[0];
      multiplied_ = counted;
    }
    Mma::add<T>(multiplied_, operand, ones);
    return operand;
  }

  // Sums the weights unrounded. It replaces to_operand() for weights that go to two_term_weights().
  MLA_DEVICE void count_exactly(const Weights& weights) {
    MLA_UNROLL
    for (int line = 0; line < kLines; ++line) {
      float sum = 0;
      MLA_UNROLL
      for (const float weight : weights[line]) sum += weight;
      multiplied_.rows[line].at[0] += row_sum(sum);
    }
  }

  // Finishes a row's softmax. Every lane of the wave must call it. With `stores`, it also writes
  // the row's statistics.
  MLA_DEVICE RowEnd finish(const Problem& p, const Schedule& s, const Destination& to, int line,
                           int row, bool stores) const {
    const auto& own = rows_[line].softmax;
    const Softmax exact{own.reference, row_sum(own.sum)};
    const float max_logit = Rule::kFalls ? row_max(own.max_logit) : exact.max;
    if (stores && row < to.block.rows && Mma::group() == 0)
      to.store_statistics(p, s, row, exact.lse(), max_logit);
    // encode_weights may have lost a NaN, which the exact sum brings back.
    return exact.finish(to.sink_logit(p, row), fmaf(exact.sum, 0, multiplied_.rows[line].at[0]));
  }

 private:
  using Rule = RescaleRule<T, kFlushesFp16Subnormals>;

  struct Row {
    OnlineSoftmax<Rule> softmax;
    // NVIDIA GPUs are short of registers, so they derive these two in every tile. AMD GPUs are
    // short of issue slots, and keep them.
    float kept_origin = 0;
    float kept_limit = -kInfinity;

    MLA_DEVICE float origin() const { return MLA_GPU_CUDA ? softmax.origin() : kept_origin; }

    // The logit above which a bf16 row needs a new reference, or centering.
    MLA_DEVICE float limit(Logits logits) const {
      return is_huge(softmax.reference) ? -kInfinity : softmax.reference + logits.ceiling;
    }

    // Takes the lane's largest score. Returns whether the row may need a new reference or
    // centering.
    MLA_DEVICE bool check(float top, Logits logits) {
      const float own = rounded_logit(top, logits.scale);
      if constexpr (Rule::kFalls) return softmax.observe(own);
      return own > (MLA_GPU_CUDA ? limit(logits) : kept_limit);
    }

    // Moves the reference if needed, and returns the rescale factor. Every lane of the wave must
    // call it. Only the row's own scores decide, so that its bits do not depend on other rows.
    MLA_DEVICE float move_reference(float top, Logits logits) {
      const float own = rounded_logit(top, logits.scale);
      const float factor =
          Rule::kFalls ? softmax.advance({row_max(own), -row_max(-own)}, row_max(softmax.max_logit))
                       : softmax.advance({row_max(own), 0}, 0, logits.ceiling);
      kept_origin = softmax.origin();
      kept_limit = limit(logits);
      return factor;
    }
  };

  // CDNA has packed instructions for two floats.
#ifdef __HIP_DEVICE_COMPILE__
  using Two = float __attribute__((ext_vector_type(2)));

  MLA_DEVICE static Two shifted(Two scores, float scale, float origin) {
    return scores * scale - origin;  // HIP contracts this
  }
#else
  struct Two {
    float at[2];

    MLA_DEVICE float operator[](int i) const { return at[i]; }
    MLA_DEVICE Two operator+(Two other) const { return {at[0] + other[0], at[1] + other[1]}; }
  };

  MLA_DEVICE static Two shifted(Two scores, float scale, float origin) {
    return {fmaf(scores[0], scale, -origin), fmaf(scores[1], scale, -origin)};
  }
#endif

  Row rows_[kLines];
  Sum multiplied_ = {};  // the sums of the rounded weights, in its first column
};

}  // namespace mla::gpu::hip
