// The scorer role: the scores, the mask and the softmax. It leaves each tile's probabilities in the
// stage, and writes the LSE.
//
// A query row's scores are spread over all four warps, which makes its maximum costly. So weights
// are taken against an earlier maximum until some logit passes it by kSlack. The largest weight is
// then no round 1, and the output is divided by the sum of the weights as they were rounded.
#pragma once

#include "kernels/hopper/quantized/key_product.cuh"

namespace mla::hopper::quantized {

template <class T, class Formats, int kRows>
class Scorer {
 public:
  MLA_DEVICE Scorer(const Problem& p, const Schedule& s, Shared<kRows>& shared)
      : p_(p), s_(s), shared_(shared) {}

  MLA_DEVICE void run() {
    shared_.for_each_segment([&](OpenSegment& open) {
      start(open.segment.block);
      Sums sums{};
      for (bool is_first = true;; is_first = false) {
        auto& stage = shared_.stages[tile_.index];
        stage.loaded.wait(tile_.parity);
        Scores scores;
        const bool is_last = score(stage, open.segment, scores);
        weigh(stage, scores, sums, is_first);
        if (is_last) break;
        publish();
      }
      finish(sums, open);
    });
  }

 private:
  using Read = Formats::template First<T>;
  using OpenSegment = Shared<kRows>::OpenSegment;
  using Stage = Shared<kRows>::Stage;
  using Scores = Accumulator<kRows>;
  static constexpr int kCount = Scores::kPerRow;  // of a thread's query rows

  struct Sums {
    float exact[kCount];
    float rounded[kCount];
  };

  static constexpr int kScorerBarrier = 1;
  static constexpr float kGain = kGainLog2<T>;
  static constexpr float kSlack = 12;  // weights stay inside fp16
  // Stands for -infinity, which cannot be subtracted from itself.
  static constexpr float kNoMax = -1e38F;

  // One thread keeps the maximum of each query row.
  MLA_DEVICE static int own_row() { return warp_in_group() * kWarpLanes + unhoisted_lane_index(); }

  MLA_DEVICE float cache_scale() const {
    return Read::kIsBlock ? 1.0F : p_.sources[0].rows.whole_scale();
  }

  // The sign of the scales goes into Q, so that the largest score is the largest logit.
  MLA_DEVICE void start(const RowBlock& block) {
    const float scale = cache_scale() * p_.q.whole_scale();
    QueryStore<T, kRows>::run(p_, block, copysignf(power_of_two(kGainLog2<T>), scale), shared_.q);
    constexpr float kLeast = 0x1p-126F;  // a masked score times 0 would be NaN
    scale_ = greater(
        fabsf(scale) * p_.scale_log2 * power_of_two(Read::loss_log2(p_) - kGainLog2<T>), kLeast);
    max_ = kNoMax;
    if (own_row() < kRows) shared_.origins[own_row()] = kNoMax;
    fence_async_proxy();
    sync_warpgroup<kScorerBarrier>();
  }

  // Returns whether this is the segment's last tile.
  MLA_DEVICE bool score(const Stage& stage, const Segment& segment, Scores& scores) const {
    bool has_nan = false;
    Formats::with_format(stage.format, [&](auto format) {
      has_nan =
          KeyProduct<T, format.value, kRows>(p_, shared_.tiles[tile_.index]).run(shared_.q, scores);
    });
    has_nan = __any_sync(kAllLanes, has_nan);
    const TileLabel label = stage.label.read();
    if (has_nan || (label.flags & TileLabel::kMasked) != 0 || !label.all_present()) {
      const int key = warp_in_group() * kWarpRows + key_in_place(unhoisted_lane_index() / 4);
      const int first_row = first_query_row();
      const auto present = static_cast<uint32_t>(label.present_bits() >> key);
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int visible =
            segment.visible_end(p_, first_row + value_column(i)) - label.first_key - key;
        MLA_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (has_nan) scores.at(half, i) = kNan;
          if (half >= visible || (present >> half & 1U) == 0) scores.at(half, i) = -kInfinity;
        }
      }
    }
    return (uniform(static_cast<int>(label.flags)) & TileLabel::kLast) != 0;
  }

  MLA_DEVICE void weigh(Stage& stage, Scores& scores, Sums& sums, bool is_first) {
    float origins[kCount];
    read_by_row(shared_.origins, origins);
    const float top = largest_of<kCount>(
        [&](int i) { return fmaf(fmaxf(scores.at(0, i), scores.at(1, i)), scale_, -origins[i]); });
    const bool raises = any_in_warpgroup<kScorerBarrier>(
        top > (p_.max_logits.data != nullptr ? kGain : kGain + kSlack));
    if (own_row() == 0) stage.has_factors = raises && !is_first;
    if (raises) {
      raise_maxima(stage, scores, sums);
      read_by_row(shared_.origins, origins);
    }

    const auto& part = shared_.probabilities[tile_.index];
    const uint32_t address =
        shared_address(&part) +
        part.chunk_offset(lane_index() / kWarpRows * kBandRows + lane_index() % kBandRows,
                          warp_in_group() * 2 + lane_index() / kBandRows % 2);
    MLA_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      Fragment fragment;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = first + word / 2 * 2;
        const float low = fast_exp2(fmaf(scores.at(word % 2, i), scale_, -origins[i]));
        const float high = fast_exp2(fmaf(scores.at(word % 2, i + 1), scale_, -origins[i + 1]));
        const uint32_t pair = fragment.words[word] = T::encode_pair(low, high);
        sums.exact[i] += low;
        sums.exact[i + 1] += high;
        sums.rounded[i] += T::decode(static_cast<uint16_t>(pair));
        sums.rounded[i + 1] += T::decode(pair >> 16);
      }
      store_fragment_transposed(address + value_column(first) * kAtomRowBytes, fragment);
    }
  }

  // Combines value(i) over the warp, and leaves the results in a table.
  template <class Value, class Combine>
  MLA_DEVICE void reduce_to(int table, Value value, Combine combine) {
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float result = reduce_column(value(i), combine);
      if (lane < 4) shared_.by_warp[table][warp_in_group()][2 * lane + value_column(i)] = result;
    }
  }

  MLA_DEVICE void raise_maxima(Stage& stage, Scores& scores, Sums& sums) {
    reduce_to(
        0, [&](int i) { return fmaxf(scores.at(0, i), scores.at(1, i)); },
        [](float a, float b) { return fmaxf(a, b); });
    sync_warpgroup<kScorerBarrier>();
    if (const int row = own_row(); row < kRows) {
      max_ = fmaxf(max_, scale_ * largest_of<kGroupWarps>(
                                      [&](int warp) { return shared_.by_warp[0][warp][row]; }));
      stage.factors[row] = fast_exp2(shared_.origins[row] - (max_ - kGain));
      shared_.origins[row] = max_ - kGain;
    }
    sync_warpgroup<kScorerBarrier>();
    float factors[kCount];
    read_by_row(stage.factors, factors);
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums.exact[i] *= factors[i];
      sums.rounded[i] *= factors[i];
    }
  }

  MLA_DEVICE void publish() {
    fence_async_proxy();
    __syncwarp();
    shared_.stages[tile_.index].scored.arrive_if(lane_index() == 0);
    tile_.advance();
  }

  MLA_DEVICE float total(int table, int row) const {
    float sum = 0;
    MLA_UNROLL
    for (int warp = 0; warp < kGroupWarps; ++warp) sum += shared_.by_warp[table][warp][row];
    return sum * power_of_two(-kGainLog2<T>);
  }

  MLA_DEVICE void finish(const Sums& sums, OpenSegment& open) {
    const auto add = [](float a, float b) { return a + b; };
    reduce_to(0, [&](int i) { return sums.exact[i]; }, add);
    reduce_to(1, [&](int i) { return sums.rounded[i]; }, add);
    sync_warpgroup<kScorerBarrier>();
    if (const int row = own_row(); row < open.segment.block.rows) {
      const float lse2 = Softmax{shared_.origins[row] + kGain, total(0, row)}.lse2();
      const float unit = cache_scale() * power_of_two(Read::loss_log2(p_) - kGainLog2<T>);
      open.normalizers[row] =
          Softmax{0, total(1, row)}.normalizer() * unit * open.segment.sink_factor(p_, row, lse2);
      open.segment.store_statistics(p_, s_, row, lse2, max_ == kNoMax ? -kInfinity : max_);
    }
    publish();
  }

  const Problem& p_;
  const Schedule& s_;
  Shared<kRows>& shared_;
  RingCursor<Shared<kRows>::kStages> tile_;
  float scale_ = 0;  // from a score to a logit
  float max_ = 0;
};

}  // namespace mla::hopper::quantized
