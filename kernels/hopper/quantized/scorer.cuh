// The scorer role: the scores, the mask and the softmax. It leaves each tile's probabilities in the
// stage, and writes the LSE.
//
// A query row's scores are spread over all four warps, which makes its maximum costly. So weights
// are taken against an earlier maximum until some logit passes it by kSlack. The largest weight is
// then no round 1, and the output is divided by the sum of the weights as they were rounded.
#pragma once

#include "kernels/hopper/quantized/key_product.cuh"

namespace mla::hopper::quantized {

template <class Formats, int kRows>
class Scorer {
 public:
  MLA_DEVICE Scorer(const Problem& p, const Schedule& s, Shared<kRows>& shared)
      : p_(p), s_(s), shared_(shared), warp_(uniform(warp_in_group())) {}

  MLA_DEVICE void run() {
    shared_.for_each_segment([&](OpenSegment& open) {
      if (own_row() < kRows) shared_.maxima[own_row()] = kNoMax;
      if (open.has_new_queries) {
        take_queries(open.segment.block);
      } else {
        sync_warpgroup(kScorerBarrier);
      }
      Sums sums{};
      for (bool is_first = true; !take_tile(sums, is_first); is_first = false) publish();
      finish(sums, open);
    });
  }

 private:
  using Read = Formats::First;
  using Weight = Read::Weight;
  using OpenSegment = Shared<kRows>::OpenSegment;
  using Stage = Shared<kRows>::Stage;
  using Scores = Accumulator<kRows>;
  static constexpr int kCount = Scores::kPerRow;  // of a thread's query rows
  using ByRow = float[kCount];

  struct Sums {
    ByRow exact;
    ByRow rounded;
  };

  static constexpr float kSlack = 12;  // weights stay inside fp16
  // Stands for -infinity, which cannot be subtracted from itself.
  static constexpr float kNoMax = -1e38F;

  // One thread looks after each query row.
  MLA_DEVICE int own_row() const { return warp_ * kWarpLanes + unhoisted_lane_index(); }

  // The first of a thread's two in a tile.
  MLA_DEVICE int own_key(int lane) const { return warp_ * kWarpRows + key_in_place(lane / 4); }

  MLA_DEVICE float cache_scale() const {
    return Read::kIsBlock ? 1.0F : p_.sources[0].rows.whole_scale();
  }

  // The sign of the scales goes into Q, so that the largest score is the largest logit.
  MLA_DEVICE void take_queries(const RowBlock& block) {
    const float scale = cache_scale() * p_.q.whole_scale();
    const float power =
        QueryStore<Weight, kRows>::run(p_, block, warp_, copysignf(1, scale), shared_);
    constexpr float kLeast = 0x1p-126F;  // a masked score times 0 would be NaN
    scale_ = greater(fabsf(scale) * fast_reciprocal(power) * p_.scale_log2, kLeast);
  }

  // Returns whether it was the segment's last.
  MLA_DEVICE bool take_tile(Sums& sums, bool is_first) {
    Stage& stage = shared_.stages[tile_.index];
    const int lane = lane_.get();
    stage.loaded.sleep_until(tile_.parity);
    Scores scores;
    TileLabel label;
    ByRow maxima;
    Formats::with_format(stage.format, [&](auto format) {
      KeyProduct<format.value, kRows>(shared_.tiles[tile_.index] + own_key(lane) * kPitch, lane % 4)
          .run(p_, shared_.q, scores, [&] {
            label = stage.label.read();
            read_by_row(lane, shared_.maxima, maxima);
          });
    });
    const bool is_last = __any_sync(kAllLanes, (label.flags & TileLabel::kLast) != 0);
    if ((label.flags & TileLabel::kMasked) != 0 || !label.all_present()) [[unlikely]]
      apply_mask(label, stage, lane, scores);

    const float excess = largest_of<kCount>(
        [&](int i) { return fmaf(fmaxf(scores.at(0, i), scores.at(1, i)), scale_, -maxima[i]); });
    const bool raises =
        any_in_warpgroup<kScorerBarrier>(excess > (p_.max_logits.data != nullptr ? 0 : kSlack));
    if (warp_ == 0 && elect_one()) stage.has_factors = raises && !is_first;
    if (raises) [[unlikely]] {
      raise_maxima(lane, stage, scores, sums);
      read_by_row(lane, shared_.maxima, maxima);
    }
    store_weights(lane, scores, maxima, sums);
    return is_last;
  }

  MLA_DEVICE void apply_mask(const TileLabel& label, const Stage& stage, int lane,
                             Scores& scores) const {
    const auto present = static_cast<uint32_t>(label.present_bits() >> (warp_ * kWarpRows));
    const bool has_words = (label.flags & TileLabel::kMasked) != 0;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto* quarters = reinterpret_cast<const uint16_t*>(&stage.seen[query_row(lane, i)]);
      const uint32_t seen =
          (has_words ? present & quarters[warp_] : present) >> key_in_place(lane / 4);
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        if ((seen >> half & 1U) == 0) scores.at(half, i) = -kInfinity;
      }
    }
  }

  MLA_DEVICE void store_weights(int lane, Scores& scores, const ByRow& maxima, Sums& sums) {
    const auto& part = shared_.probabilities[tile_.index];
    const uint32_t address =
        shared_address(&part) + part.chunk_offset(lane / kWarpRows * kBandRows + lane % kBandRows,
                                                  warp_ * 2 + lane / kBandRows % 2);
    MLA_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      Fragment fragment;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = first + word / 2 * 2;
        const float low = fast_exp2(fmaf(scores.at(word % 2, i), scale_, -maxima[i]));
        const float high = fast_exp2(fmaf(scores.at(word % 2, i + 1), scale_, -maxima[i + 1]));
        const uint32_t pair = fragment.words[word] = Weight::encode_pair(low, high);
        sums.exact[i] += low;
        sums.exact[i + 1] += high;
        sums.rounded[i] += Weight::decode(static_cast<uint16_t>(pair));
        sums.rounded[i + 1] += Weight::decode(pair >> 16);
      }
      store_fragment_transposed(address + value_column(first) * kAtomRowBytes, fragment);
    }
  }

  // Combines each row's values over the eight lanes that share it. At each step two lanes swap half
  // of their rows, as long as they have more than two. Returns the first of the two that are left.
  template <int kMask = 4, int kHeld = kCount, class Combine>
  MLA_DEVICE static int fold(int lane, ByRow& values, Combine combine) {
    constexpr int kKept = greater(kHeld / 2, 2);
    const bool keeps_upper = (lane & kMask) != 0;
    MLA_UNROLL
    for (int i = 0; i < kKept; ++i) {
      const float lower = values[i];
      const float upper = values[i + kHeld - kKept];
      values[i] = combine(keeps_upper ? upper : lower,
                          __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, kMask));
    }
    const int skipped = keeps_upper ? kHeld - kKept : 0;
    if constexpr (2 * kMask < kWarpLanes)
      return skipped + fold<2 * kMask, kKept>(lane, values, combine);
    return skipped;
  }

  // The same, leaving each warp's results in a table for all to read.
  template <class Combine>
  MLA_DEVICE void reduce(ByRow& values, Combine combine) {
    const int lane = unhoisted_lane_index();
    const int row = query_row(lane, fold(lane, values, combine));
    *reinterpret_cast<float2*>(&shared_.by_warp[warp_][row]) = {values[0], values[1]};
    sync_warpgroup(kScorerBarrier);
  }

  MLA_DEVICE void raise_maxima(int lane, Stage& stage, Scores& scores, Sums& sums) {
    ByRow values;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = fmaxf(scores.at(0, i), scores.at(1, i));
    reduce(values, [](float a, float b) { return fmaxf(a, b); });
    if (const int row = own_row(); row < kRows) {
      const float before = shared_.maxima[row];
      const float top =
          largest_of<kGroupWarps>([&](int warp) { return shared_.by_warp[warp][row]; });
      const float after = shared_.maxima[row] = fmaxf(before, top * scale_);
      stage.factors[row] = fast_exp2(before - after);
    }
    sync_warpgroup(kScorerBarrier);
    read_by_row(lane, stage.factors, values);
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums.exact[i] *= values[i];
      sums.rounded[i] *= values[i];
    }
  }

  MLA_DEVICE void publish() {
    fence_async_proxy();
    shared_.stages[tile_.index].scored.arrive();
    tile_.advance();
  }

  // For a thread's own row, if it has one.
  MLA_DEVICE float total(ByRow& values) {
    reduce(values, [](float a, float b) { return a + b; });
    float sum = 0;
    MLA_UNROLL
    for (int warp = 0; warp < kGroupWarps; ++warp) sum += shared_.by_warp[warp][own_row() % kRows];
    return sum;
  }

  MLA_DEVICE void finish(Sums& sums, OpenSegment& open) {
    const float exact = total(sums.exact);
    sync_warpgroup(kScorerBarrier);
    const float rounded = total(sums.rounded);
    const int row = own_row();
    Softmax softmax;
    if (row < kRows) {
      softmax = {shared_.maxima[row] == kNoMax ? -kInfinity : shared_.maxima[row], exact};
      const float unit = cache_scale() * power_of_two(Read::kLossLog2);
      open.lse2[row] = softmax.lse2();
      open.normalizers[row] = Softmax{0, rounded}.normalizer() * unit *
                              open.segment.sink_factor(p_, row, softmax.lse2());
    }
    publish();
    if (row < open.segment.block.rows)
      open.segment.store_statistics(p_, s_, row, softmax.lse2(), softmax.max);
  }

  const Problem& p_;
  const Schedule& s_;
  Shared<kRows>& shared_;
  int warp_;
  KeptLane lane_;
  RingCursor<Shared<kRows>::kStages> tile_;
  float scale_ = 0;  // from a score to a logit
};

}  // namespace mla::hopper::quantized
