// The QK consumer of hopper_quantized: the scores, the mask and the online softmax. It leaves each
// tile's probabilities in the stage, and writes the LSE.
#pragma once

#include "kernels/hopper/quantized/qk_product_fp8.cuh"

namespace mla::gpu::hopper::quantized {

template <class Formats, int kRows>
class QkConsumer {
  using SharedStorage = quantized::SharedStorage<Formats, kRows>;

 public:
  MLA_DEVICE QkConsumer(const Problem& p, const Schedule& s, SharedStorage& smem)
      : p_(p), s_(s), smem_(smem), warp_(uniform(warp_in_group())) {}

  // Each round computes a split's tiles, issues the loads of the next split's Q, and only then
  // releases the PV consumers' epilogue, whose stores would delay those loads. The first round only
  // loads Q.
  MLA_DEVICE void mainloop() {
    RowBlock block{};
    bool has_new_queries = false;
    for (RingCursor<SharedStorage::kOpenSplits> next;; next.advance()) {
      const bool has_split = any_lane(block.rows > 0);
      Softmax softmax(p_, smem_.softmax, warp_);
      if (has_split) take_split(block, has_new_queries, softmax);

      smem_.split_full[next.index].sleep_until(next.parity);
      block = smem_.splits[next.index].split.block;
      has_new_queries = any_lane(smem_.splits[next.index].has_new_queries);
      if constexpr (!Formats::kHasFp8Scores) {
        if (has_new_queries) Queries::fetch(p_, block, warp_, smem_);
      }
      smem_.queries_issued.arrive_if(!has_split);
      if (has_split) epilogue(softmax, next.before());
      if (__all_sync(kAllLanes, block.rows == 0)) return;
    }
  }

 private:
  using Read = Formats::First;
  using Softmax = SharedStorage::Softmax;
  using OpenSplit = SharedStorage::OpenSplit;
  using Stage = SharedStorage::Stage;
  using Scores = Accumulator<kRows>;
  using Queries = QueryStore<Formats, kRows>;

  // Whether a tile's probabilities are published only during the next tile's Q K^T. Blocks of 16
  // rows with three stages are memory-bound, and need their stages released quickly.
  static constexpr bool kHoldsBack = kRows > kWarpRows || SharedStorage::kStages > 3;

  struct Progress {
    bool is_first = true;
    bool owes = false;  // the tile before is not yet published, and this one is already full
  };

  MLA_DEVICE float cache_scale() const {
    return Read::kIsBlock ? 1.0F : p_.sources[0].rows.whole_scale();
  }

  MLA_DEVICE void take_split(const RowBlock& block, bool has_new_queries, Softmax& softmax) {
    if (has_new_queries) {
      take_queries(block);
    } else {
      sync_warpgroup(kQkBarrier);
    }
    for (Progress progress; !take_tile(softmax, progress);) tile_.advance();
    tile_.advance();
  }

  MLA_DEVICE void epilogue(Softmax& softmax, int index) {
    const float unit = cache_scale() * power_of_two(Read::kLossLog2 +
                                                    (Read::kHasFloatScales ? kUsualScaleLog2 : 0));
    softmax.epilogue(s_, smem_.splits[index], unit,
                     [&] { smem_.normalizers_full[index].arrive(); });
  }

  // The sign of the scales goes into Q, so that the largest score is the largest logit.
  MLA_DEVICE void take_queries(const RowBlock& block) {
    const float scale = cache_scale() * p_.q.whole_scale();
    float power = 1;
    if constexpr (Formats::kHasFp8Scores) {
      Fp8QkProduct<kRows>::store_queries(p_, block, warp_, signbit(scale), smem_.q);
    } else {
      const auto scaling = Queries::convert(p_, block, warp_, copysignf(1, scale), smem_);
      power = scaling.common;
      has_row_factors_ = scaling.has_row_factors;
    }

    scale_ = max(fabsf(scale) * fast_reciprocal(power) * p_.scale_log2, kMinLogitScale);
  }

  template <Format kFormat>
  MLA_DEVICE KeyFactors multiply(int lane, Scores& scores, auto signal_pv, auto meanwhile) const {
    std::conditional_t<Formats::kHasFp8Scores, Fp8QkProduct<kRows>,
                       QkProduct<kFormat, kRows, Formats::kAtoms>>
        product(smem_.tiles[tile_.index] + warp_ * kWarpRows * SharedStorage::kPitch, lane, scale_,
                !has_row_factors_);
    const auto chores = [&] {
      if constexpr (Read::kHasFloatScales)
        product.leave_scales(warp_, lane, smem_.stages[tile_.index].scales);
      meanwhile();
    };
    if constexpr (!Formats::kIsPadded) {
      if (packing_of(kFormat).width(p_.d_qk) < kMaxDqk)
        return product.template run<kMaxAtoms - 1>(smem_.q, scores, signal_pv, chores);
    }
    return product.template run<Formats::kAtoms>(smem_.q, scores, signal_pv, chores);
  }

  // Undoes the rows' own powers of two, and then adds the gains that the key product left out.
  MLA_DEVICE void apply_row_factors(int lane, const KeyFactors& factors, Scores& scores) const {
    typename Softmax::ByRow by_row;
    read_by_row(lane, smem_.row_factors, by_row);
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const float gain = Read::kHasFloatScales ? factors.gain_as_score(key) : 0;
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i)
        scores.at(key, i) = fmaf(scores.at(key, i), by_row[i], gain);
    }
  }

  // Keeps a hidden key's NaN or infinity out of P V, where its weight of 0 would give NaN in every
  // row. Such a key has no finite logit in any row. Its row of the tile becomes zeros, and its
  // scores NaN for the rows that see it.
  MLA_DEVICE void clear_bad_keys(KeyFactors& factors, Scores& scores) const {
    constexpr KeyOrder kOrder = key_order<Formats>();
    constexpr int kQuadLanes = 4;
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      float least = kInfinity;
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i) least = fminf(least, fabsf(scores.at(key, i)));
      const uint32_t good = __ballot_sync(kAllLanes, least * factors.to_logit[key] < kInfinity);
      if ((good >> (lane & -kQuadLanes) & 0xfU) != 0) [[likely]]
        continue;
      auto* row = reinterpret_cast<Chunk*>(
          smem_.tiles[tile_.index] +
          (warp_ * kWarpRows + kOrder.key(lane / 4) + key * kOrder.step()) * Read::kPitch);
      MLA_NO_UNROLL
      for (int i = lane % kQuadLanes; i < Read::kPitch / kChunkBytes; i += kQuadLanes) row[i] = {};
      if constexpr (Read::kHasFloatScales)
        smem_.stages[tile_.index].scales.of(warp_, lane, key) = 0;
      factors.to_logit[key] = 1;
      factors.gain_log2[key] = 0;
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i) scores.at(key, i) = kNan;
    }
  }

  // Computes one tile's probabilities, and publishes those of the tile before if they are still
  // held. Returns whether this tile was the split's last.
  MLA_DEVICE bool take_tile(Softmax& softmax, Progress& progress) {
    Stage& stage = smem_.stages[tile_.index];
    const int lane = lane_.get();
    if (!progress.owes) stage.full.sleep_until(tile_.parity);
    bool next_is_full = false;
    Scores scores;
    KeyFactors factors;
    TileLabel label;
    typename Softmax::ByRow offsets;
    with_tile_format<Formats>(p_, stage.format, [&](auto format) {
      // The tile before is published late in this product, so that its P V runs mostly during this
      // tile's softmax.
      const auto signal_pv = [&] { smem_.stages[tile_.before()].p_full.arrive_if(progress.owes); };
      factors = multiply<format.value>(lane, scores, signal_pv, [&] {
        label = stage.label.read();
        softmax.read_offsets(lane, offsets);
        const auto next = tile_.next();
        next_is_full = smem_.stages[next.index].full.completed(next.parity);
      });
    });
    const bool is_last = any_lane((label.flags & TileLabel::kLast) != 0);
    if (!Formats::kHasFp8Scores && has_row_factors_) [[unlikely]]
      apply_row_factors(lane, factors, scores);
    if ((label.flags & TileLabel::kMasked) != 0 || !label.all_present()) [[unlikely]] {
      if ((label.flags & TileLabel::kMasked) != 0) clear_bad_keys(factors, scores);
      softmax.apply_mask(label, smem_.seen(tile_.index), key_order<Formats>(), lane, scores);
    }
    softmax.apply_softmax(lane, scores, factors, offsets, progress.is_first,
                          label.present_bits() != 0, smem_.probabilities[tile_.index],
                          stage.has_factors, stage.factors);

    progress = {false, kHoldsBack && !is_last && __all_sync(kAllLanes, next_is_full)};
    fence_async_proxy();
    stage.p_full.arrive_if(!progress.owes);
    return is_last;
  }

  const Problem& p_;
  const Schedule& s_;
  SharedStorage& smem_;
  int warp_;
  KeptLane lane_;
  RingCursor<SharedStorage::kStages> tile_;
  float scale_ = 0;  // the factor from a score to a logit
  bool has_row_factors_ = false;
};

}  // namespace mla::gpu::hopper::quantized
