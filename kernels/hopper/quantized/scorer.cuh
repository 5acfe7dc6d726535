// The scorer role: the scores, the mask and the softmax. It leaves each tile's probabilities in the
// stage, and writes the LSE.
//
// A query row's scores are spread over all four warps, which makes its maximum costly. So weights
// are taken against an earlier maximum until some logit passes it by kSlack. The largest weight is
// then no round 1, so with bf16 weights the output is divided by their sum as they were rounded.
#pragma once

#include "kernels/hopper/quantized/fp8_product.cuh"

namespace mla::hopper::quantized {

template <class Formats, int kRows>
class Scorer {
  using Shared = quantized::Shared<Formats, kRows>;

 public:
  MLA_DEVICE Scorer(const Problem& p, const Schedule& s, Shared& shared)
      : p_(p), s_(s), shared_(shared), warp_(uniform(warp_in_group())) {}

  MLA_DEVICE void run() {
    shared_.for_each_segment([&](OpenSegment& open, auto at) {
      if (own_row() < kRows) shared_.offsets[own_row()] = kNoOffset;
      if (open.has_new_queries) {
        take_queries(open.segment.block);
      } else {
        sync_warpgroup(kScorerBarrier);
      }
      Totals totals;
      for (Progress progress; !take_tile(totals, progress);) tile_.advance();
      tile_.advance();
      finish(totals, open, shared_.summed[at.index]);
    });
  }

 private:
  using Read = Formats::First;
  using Weight = Read::Weight;
  using OpenSegment = Shared::OpenSegment;
  using Stage = Shared::Stage;
  using Scores = Accumulator<kRows>;
  static constexpr int kCount = Scores::kPerRow;  // of a thread's query rows
  using ByRow = float[kCount];

  static constexpr bool kSumsRounded = std::is_same_v<Weight, Bf16>;

  struct Totals {
    ByRow exact{};
    ByRow rounded{};
  };

  struct Progress {
    bool is_first = true;
    bool owes = false;  // the tile before is yet to be passed on, and this one is loaded
  };

  static constexpr float kSlack = 12;  // weights stay inside fp16
  // Stands for infinity, which cannot be subtracted from itself.
  static constexpr float kNoOffset = 1e38F;

  // One thread looks after each query row.
  MLA_DEVICE static int own_row() { return unhoisted_thread_in_group(); }

  MLA_DEVICE float cache_scale() const {
    return Read::kIsBlock ? 1.0F : p_.sources[0].rows.whole_scale();
  }

  // The sign of the scales goes into Q, so that the largest score is the largest logit.
  MLA_DEVICE void take_queries(const RowBlock& block) {
    const float scale = cache_scale() * p_.q.whole_scale();
    float power = 1;
    if constexpr (Formats::kHasFp8Scores) {
      Fp8KeyProduct::store_queries(p_, block, warp_, signbit(scale), shared_.q);
    } else {
      power = QueryStore<Formats, kRows>::run(p_, block, warp_, copysignf(1, scale), shared_);
    }

    scale_ = greater(fabsf(scale) * fast_reciprocal(power) * p_.scale_log2, kLeastFactor);
  }

  template <Format kFormat, class... Arguments>
  MLA_DEVICE KeyFactors multiply(int lane, Scores& scores, Arguments... arguments) const {
    std::conditional_t<Formats::kHasFp8Scores, Fp8KeyProduct, KeyProduct<kFormat, kRows>> product(
        shared_.tiles[tile_.index] + warp_ * kWarpRows * Shared::kPitch, lane, scale_);
    return packing_of(kFormat).width(p_.d_qk) == kMaxDqk
               ? product.template run<kMaxAtoms>(shared_.q, scores, arguments...)
               : product.template run<kMaxAtoms - 1>(shared_.q, scores, arguments...);
  }

  // Passes on the tile before. Returns whether this one was the segment's last.
  MLA_DEVICE bool take_tile(Totals& totals, Progress& progress) {
    Stage& stage = shared_.stages[tile_.index];
    const int lane = lane_.get();
    if (!progress.owes) stage.loaded.sleep_until(tile_.parity);
    bool next_is_loaded = false;
    Scores scores;
    KeyFactors factors;
    TileLabel label;
    ByRow offsets;
    with_tile_format<Formats>(p_, stage.format, [&](auto format) {
      // The accumulators get the tile before only now, so that they run beside the softmax and not
      // in the way of this product.
      const auto cue = [&] { shared_.stages[tile_.before()].scored.arrive_if(progress.owes); };
      factors = multiply<format.value>(lane, scores, cue, [&] {
        label = stage.label.read();
        read_by_row(lane, shared_.offsets, offsets);
        const auto next = tile_.next();
        next_is_loaded = shared_.stages[next.index].loaded.completed(next.parity);
      });
    });
    const bool is_last = __any_sync(kAllLanes, (label.flags & TileLabel::kLast) != 0);
    if ((label.flags & TileLabel::kMasked) != 0 || !label.all_present()) [[unlikely]]
      apply_mask(label, lane, scores);
    if (p_.max_logits.data != nullptr) [[unlikely]]
      track_max_logits(scores, factors, progress.is_first);

    Scores exponents = to_exponents(scores, factors, offsets);
    const bool raises = any_in_warpgroup<kScorerBarrier>(largest_bits<2 * kCount>([&](int i) {
                                                           return exponents.values[i];
                                                         }) > __float_as_int(kSlack));
    if (warp_ == 0 && elect_one()) stage.has_factors = raises && !progress.is_first;
    if (raises) [[unlikely]] {
      raise_maxima(lane, stage, scores, factors, totals);
      read_by_row(lane, shared_.offsets, offsets);
      exponents = to_exponents(scores, factors, offsets);
    }
    store_weights(lane, exponents, factors, totals);

    progress = {false, !is_last && __all_sync(kAllLanes, next_is_loaded)};
    fence_async_proxy();
    stage.scored.arrive_if(!progress.owes);
    return is_last;
  }

  MLA_DEVICE static Scores to_exponents(Scores& scores, const KeyFactors& factors,
                                        const ByRow& offsets) {
    Scores exponents;
    MLA_UNROLL
    for (int i = 0; i < 2 * kCount; ++i)
      exponents.at(i % 2, i / 2) =
          fmaf(scores.at(i % 2, i / 2), factors.to_logit[i % 2], offsets[i / 2]);
    return exponents;
  }

  MLA_DEVICE void apply_mask(const TileLabel& label, int lane, Scores& scores) const {
    const int warp = unhoisted_thread_in_group() / kWarpLanes;
    const auto present = static_cast<uint32_t>(label.present_bits() >> (warp * kWarpRows));
    const bool has_words = (label.flags & TileLabel::kMasked) != 0;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto* quarters =
          reinterpret_cast<const uint16_t*>(&shared_.seen(tile_.index)[query_row(lane, i)]);
      const uint32_t seen =
          (has_words ? present & quarters[warp] : present) >> key_order<Formats>().key(lane / 4);
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        if ((seen >> half * key_order<Formats>().step() & 1U) == 0) scores.at(half, i) = -kInfinity;
      }
    }
  }

  MLA_DEVICE void store_weights(int lane, Scores& exponents, const KeyFactors& factors,
                                Totals& totals) {
    const auto& part = shared_.probabilities[tile_.index];
    const uint32_t address =
        shared_address(&part) + part.chunk_offset(lane / kWarpRows * kBandRows + lane % kBandRows,
                                                  warp_ * 2 + lane / kBandRows % 2);
    MLA_UNROLL
    for (int slice = 0; slice < kRows / kWarpRows; ++slice) {
      Fragment fragment;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = slice * 4 + word / 2 * 2;
        const float low = fast_exp2(exponents.at(word % 2, i));
        const float high = fast_exp2(exponents.at(word % 2, i + 1));
        const uint32_t pair = fragment.words[word] = Weight::encode_pair(low, high);
        const float unit =
            Read::kHasFloatScales ? power_of_two(-factors.gain_log2[word % 2]) : 1.0F;
        totals.exact[i] += low * unit;
        totals.exact[i + 1] += high * unit;
        if constexpr (!kSumsRounded) continue;
        totals.rounded[i] += Weight::decode(static_cast<uint16_t>(pair));
        totals.rounded[i + 1] += Weight::decode(pair >> 16);
      }
      store_fragment_transposed(address + slice * kWarpRows * kAtomRowBytes, fragment);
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

  // Leaves each warp's results in a table for all to read.
  MLA_DEVICE void share(int lane, int first, const ByRow& folded) {
    *reinterpret_cast<float2*>(&shared_.by_warp[own_row() / kWarpLanes][query_row(lane, first)]) = {
        folded[0], folded[1]};
    sync_warpgroup(kScorerBarrier);
  }

  // Of a thread's own row.
  MLA_DEVICE float largest_shared() const {
    return largest_of<kGroupWarps>([&](int warp) { return shared_.by_warp[warp][own_row()]; });
  }

  // Folds the largest logit of each row, with or without the gains.
  MLA_DEVICE static int fold_logits(int lane, Scores& scores, const KeyFactors& factors,
                                    bool with_gains, ByRow& tops) {
    const auto logit = [&](int key, int i) {
      const int gain = with_gains || !Read::kHasFloatScales ? 0 : factors.gain_log2[key];
      return fmaf(scores.at(key, i), factors.to_logit[key], static_cast<float>(-gain));
    };
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) tops[i] = fmaxf(logit(0, i), logit(1, i));
    return fold(lane, tops, [](float a, float b) { return fmaxf(a, b); });
  }

  MLA_DEVICE void track_max_logits(Scores& scores, const KeyFactors& factors, bool is_first) {
    const int lane = unhoisted_lane_index();
    ByRow tops;
    const int first = fold_logits(lane, scores, factors, false, tops);
    share(lane, first, tops);
    if (const int row = own_row(); row < kRows)
      shared_.max_logits[row] =
          fmaxf(is_first ? -kInfinity : shared_.max_logits[row], largest_shared());
  }

  MLA_DEVICE void raise_maxima(int lane, Stage& stage, Scores& scores, const KeyFactors& factors,
                               Totals& totals) {
    ByRow values;
    const int first = fold_logits(unhoisted_lane_index(), scores, factors, true, values);
    share(lane, first, values);
    if (const int row = own_row(); row < kRows) {
      const float before = shared_.offsets[row];
      const float after = shared_.offsets[row] = fminf(before, -largest_shared());
      stage.factors[row] = fast_exp2(after - before);
    }
    sync_warpgroup(kScorerBarrier);
    read_by_row(lane, stage.factors, values);
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      totals.exact[i] *= values[i];
      if constexpr (kSumsRounded) totals.rounded[i] *= values[i];
    }
  }

  // For a thread's own row, if it has one.
  MLA_DEVICE float total(ByRow& values) {
    const int lane = unhoisted_lane_index();
    share(lane, fold(lane, values, [](float a, float b) { return a + b; }), values);
    float sum = 0;
    MLA_UNROLL
    for (int warp = 0; warp < kGroupWarps; ++warp) sum += shared_.by_warp[warp][own_row() % kRows];
    return sum;
  }

  MLA_DEVICE void finish(Totals& totals, OpenSegment& open, Barrier& summed) {
    const float exact = total(totals.exact);
    if constexpr (kSumsRounded) sync_warpgroup(kScorerBarrier);
    const float rounded = kSumsRounded ? total(totals.rounded) : exact;
    const int row = own_row();
    float lse2 = 0;
    if (row < kRows) {
      lse2 = open.lse2[row] = Softmax{-shared_.offsets[row], exact}.lse2();
      const float unit =
          cache_scale() *
          power_of_two(Read::kLossLog2 + (Read::kHasFloatScales ? kUsualScaleLog2 : 0));
      open.normalizers[row] =
          Softmax{0, rounded}.normalizer() * unit * open.segment.sink_factor(p_, row, lse2);
    }
    summed.arrive();
    // NOLINTBEGIN(clang-analyzer-security.ArrayBound): a block has at most kRows
    if (row < open.segment.block.rows)
      open.segment.store_statistics(p_, s_, row, lse2, shared_.max_logits[row]);
    // NOLINTEND(clang-analyzer-security.ArrayBound)
  }

  const Problem& p_;
  const Schedule& s_;
  Shared& shared_;
  int warp_;
  KeptLane lane_;
  RingCursor<Shared::kStages> tile_;
  float scale_ = 0;  // from a score to a logit
};

}  // namespace mla::hopper::quantized
