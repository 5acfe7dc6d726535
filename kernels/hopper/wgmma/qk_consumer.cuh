// The QK consumer of hopper_wgmma: S = Q K^T, the mask and the online softmax. It leaves each
// tile's probabilities and rescale factors in the stage, and writes the LSE.
//
// Most of Q stays in registers. That leaves smem to the pipeline and saves its bandwidth, all of
// which a 64 x 64 wgmma with both operands in smem would use.
//
// online_softmax.hpp says when a row is rescaled. The largest weight is seldom exactly 1, so with
// bf16 weights the output is divided by the sum of the rounded weights.
#pragma once

#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper {

template <class T, class W, Keys kKeys>
class QkConsumer {
  static constexpr bool kTakesMask = kKeys == Keys::kPagedMasked;
  // Whether the variant has few registers to spare, because it masks every tile or takes lists of
  // fp16 keys.
  static constexpr bool kIsTight =
      kTakesMask || kKeys == Keys::kUnited || (has_lists(kKeys) && std::is_same_v<T, Fp16>);

 public:
  MLA_DEVICE QkConsumer(const Problem& p, const Schedule& s, SharedStorage& smem, bool uses_tma)
      : p_(p), s_(s), smem_(smem), uses_tma_(uses_tma) {}

  MLA_DEVICE void mainloop() {
    uint32_t flags = 0;
    for (int open = 0;; open = next_open_split(open)) {
      if ((flags & TileLabel::kBreak) != 0) {
        flags = 0;
      } else {
        wait_for(kLeft);
        flags = label(cursor_.stage).flags;
        if ((flags & TileLabel::kStop) != 0) break;
        take_queries();
        cursor_ = cursor_.next();
      }

      Row rows[2];
      Progress progress;
      while ((flags & TileLabel::kLast) == 0) {
        Scores scores;
        issue_qk(scores, progress);
        // Smem reads are slow while wgmmas run, so these two are issued before the wait.
        flags = mask_flags();
        progress.ready = is_ready(cursor_.next());
        wgmma_wait();
        scores.pin();
        if ((flags & TileLabel::kMasked) != 0) apply_mask(scores);
        move_references(scores, rows, progress);
        store_probabilities(scores, rows);
        cursor_ = cursor_.next();
      }
      epilogue(rows, smem_.splits[open], (flags & TileLabel::kBreak) != 0);
    }
    cursor_ = cursor_.next();
    hand_over();
  }

 private:
  using Scores = Accumulator<kTileKeys>;

  using Rule = RescaleRule<T>;

  // A lane's state for one of its rows. The lanes' sums are reduced only in the epilogue.
  struct Row {
    OnlineSoftmax<Rule> softmax;
    float rounded_sum = 0;
    // With bf16, scores are compared as integers, which takes fewer instructions but orders only
    // positive ones. These are the bits of the score that passes the ceiling, and of the lane's
    // largest score.
    int limit = INT32_MIN;
    int top = 0;
  };

  struct Progress {
    bool ready = false;         // the tile's product can start with no wait and no fence
    bool has_signaled = false;  // both PV consumers were already signaled for the tile before
  };

  static constexpr bool kSumsRounded = std::is_same_v<T, Bf16>;

  static constexpr int kSteps = W::kDqk / kMmaDepth;
  static constexpr int kFirstRightStep = W::first_step(kRight);
  // The first steps read Q from smem. Those wgmmas queue up, which leaves time to test a barrier.
  // A mask needs the registers of one more step.
  static constexpr int kRegisterSteps = min(kIsTight ? 20 : 21, kSteps - 1);
  static constexpr int kSmemSteps = kSteps - kRegisterSteps;
  static_assert(kSmemSteps <= kHalfAtoms * kAtomSteps, "the rest of Q must fit q_rest");

  template <int kAtoms>
  MLA_DEVICE static uint32_t fragment_address(const Part<kAtoms>& part, int thread, int step) {
    const int lane = thread % kWarpLanes;
    const int warp = thread / kWarpLanes;
    return hopper::fragment_address(part, warp * kWarpRows + lane % kWarpRows, lane, step);
  }

  MLA_DEVICE TileLabel label(int stage) const { return smem_.labels[stage].read(); }

  MLA_DEVICE void wait_for(Side side) { smem_.full[cursor_.stage][side].wait(cursor_.parity); }

  // The tile's flags, with kMasked also if a key is absent.
  MLA_DEVICE uint32_t mask_flags() const {
    const TileLabel tile = label(cursor_.stage);
    return tile.flags | (tile.all_present() ? 0U : TileLabel::kMasked);
  }

  MLA_DEVICE bool is_full(Cursor at, Side side) const {
    return smem_.full[at.stage][side].completed_for_warp(at.parity);
  }

  MLA_DEVICE bool is_ready(Cursor at) const {
    return uses_tma_ && is_full(at, kLeft) && label(at.stage).all_present();
  }

  // Passes the previous tile's probabilities to the PV consumers.
  MLA_DEVICE void publish() {
    fence_async_proxy();
    smem_.p_full[cursor_.previous_stage()].arrive();
  }

  // Lets a PV consumer multiply the previous tile. The left one is signaled once this tile's Q K^T
  // is all issued. The right one is signaled during the softmax, when the tensor cores would
  // otherwise be idle.
  MLA_DEVICE void signal_pv(Side side, bool condition) {
    smem_.pv_turn[cursor_.previous_stage()][side].arrive_if(condition && lane_index() == 0);
  }

  MLA_DEVICE void hand_over() {
    publish();
    signal_pv(kLeft, true);
    signal_pv(kRight, true);
  }

  MLA_DEVICE void take_queries() {
    wait_for(kRight);
    // With a mask, there are no registers for the addresses that the compiler would hoist.
    const int thread = kIsTight ? unhoisted_thread_in_group() : thread_index() % kGroupThreads;
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Fragment fragment =
          load_fragment(at_step<W>(smem_, cursor_, step, [&](const auto& part, int within) {
            return fragment_address(part, thread, within);
          }));
      if (step < kSmemSteps) {
        store_fragment(fragment_address(smem_.q_rest, thread, step), fragment);
      } else {
        q_[step - kSmemSteps] = fragment;
      }
    }
    fence_async_proxy();
    sync_warpgroup(kQkBarrier);
  }

  // Waits for one side of the tile. If it is not there yet, the PV consumers are signaled first, so
  // that the previous tile's stage is released meanwhile.
  MLA_DEVICE void wait_and_signal_pv(Side side, Progress& progress) {
    if (is_full(cursor_, side)) return;
    signal_pv(kLeft, !progress.has_signaled);
    signal_pv(kRight, !progress.has_signaled);
    progress.has_signaled = true;
    wait_for(side);
  }

  MLA_DEVICE void issue_qk(Scores& scores, Progress& progress) {
    publish();
    progress.has_signaled = false;
    bool gathered = false;
    if (!progress.ready) {
      wait_and_signal_pv(kLeft, progress);
      // Gathered rows were not written by TMA, so wgmma needs a proxy fence. The fence is too slow
      // to take for every tile.
      gathered = !uses_tma_ || !label(cursor_.stage).all_present();
      if (gathered) fence_async_proxy();
    }
    wgmma_fence();

    bool right_is_ready = false;
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSmemSteps) right_is_ready = is_full(cursor_, kRight) && !gathered;
      if (step == kFirstRightStep) {
        if (!right_is_ready) {
          wait_and_signal_pv(kRight, progress);
          if (gathered) fence_async_proxy();
        }
        wgmma_fence();
      }
      const Descriptor keys = key_operand<W>(smem_, cursor_, step);
      if (step == 0) {
        mma_assign<T>(scores, operand(smem_.q_rest, step), keys);
      } else if (step < kSmemSteps) {
        mma_add<T>(scores, operand(smem_.q_rest, step), keys);
      } else {
        mma_add<T>(scores, q_[step - kSmemSteps], keys);
      }
    }
    wgmma_commit();
    signal_pv(kLeft, !progress.has_signaled);
  }

  MLA_DEVICE void apply_mask(Scores& scores) const {
    if (kKeys != Keys::kListed && (label(cursor_.stage).flags & TileLabel::kMasked) != 0)
      clear_bad_values<T, W>(smem_, cursor_, scores.is_finite(0));
    scores.pin();
    const TileLabel tile = label(cursor_.stage);
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint64_t seen = tile.present_bits();
      if ((tile.flags & TileLabel::kMasked) != 0) seen &= smem_.seen[cursor_.stage][own_row(half)];
      scores.hide(half, 0, seen);
    }
    if (kTakesMask && (tile.flags & TileLabel::kMixed) != 0) add_bias(scores);
  }

  // A bias with the range of a float could overflow in the unit of scores. So with such a one,
  // apply_mask() turns the scores into logits.
  MLA_DEVICE bool is_bias_wide() const { return kTakesMask && p_.bias.code != Code::kFp16; }

  // The factor from what apply_mask() leaves to a logit.
  MLA_DEVICE float scale() const { return is_bias_wide() ? 1.0F : p_.scale_log2; }

  MLA_DEVICE void add_bias(Scores& scores) const {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      // Nothing here may be kept from before, since the mainloop has no registers for it.
      scores.pin();
      const int thread = unhoisted_thread_in_group();
      const MaskTile mask{smem_.mask_values[cursor_.stage], smem_.labels[cursor_.stage].mask};
      const MaskRow row = mask.row(p_, block_row(thread / kWarpLanes, half, thread / 4 % kBandRows),
                                   thread % 4 * 2);
      if (!any_lane(row.count > 0)) {
        MLA_UNROLL
        for (int i = 0; i < Scores::kPerRow; ++i)
          scores.at(half, i) *= is_bias_wide() ? p_.scale_log2 : 1;
      } else if (p_.bias.code == Code::kFloat) {
        add_row<uint32_t>(scores, half, row);
      } else {
        add_row<uint16_t>(scores, half, row);
      }
    }
  }

  // The mainloop has no registers for unrolling this loop, so it rotates the scores.
  template <class Word>
  MLA_DEVICE void add_row(Scores& scores, int half, MaskRow row) const {
    constexpr int kAtOnce = 4;
    MLA_NO_UNROLL
    for (int turn = 0; turn < Scores::kPerRow / kAtOnce; ++turn) {
      uint32_t bits[kAtOnce];
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) bits[i] = row.read<Word>(value_column(i));
      materialize(bits[0], bits[1], bits[2], bits[3]);  // so that no load waits for another
      row = {row.values + value_column(kAtOnce) * sizeof(Word), row.count - value_column(kAtOnce)};
      float biased[kAtOnce];
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const auto wide = bit_cast<float>(bits[i] << (32 - 8 * sizeof(Word)));
        biased[i] = with_bias(scores.at(half, i),
                              sizeof(Word) == 4 || is_bias_wide() ? wide : Fp16::decode(bits[i]));
      }
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i)
        scores.at(half, i) =
            i + kAtOnce < Scores::kPerRow ? scores.at(half, i + kAtOnce) : biased[i % kAtOnce];
    }
  }

  MLA_DEVICE float with_bias(float score, float bias) const {
    const float sum =
        fmaf(bias, kLog2e * fast_reciprocal(scale()), score * (is_bias_wide() ? p_.scale_log2 : 1));
    // Frameworks hide keys with the lowest float, which must not overflow.
    return fminf(score, bias) == -kInfinity ? -kInfinity : max_keeping_nan(sum, -FLT_MAX);
  }

  // Returns the largest logit in the lane's share of a row.
  MLA_DEVICE float largest_logit(Scores& scores, int half) const {
    return rounded_logit(max_of<Scores::kPerRow>([&](int i) { return scores.at(half, i); }),
                         scale());
  }

  // Whether any row of the warp may need a new reference, or centering.
  MLA_DEVICE bool is_past_limits(Scores& scores, Row (&rows)[2]) const {
    bool is_past = false;
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Row& row = rows[half];
      if constexpr (Rule::kFalls) {
        is_past |= row.softmax.observe(largest_logit(scores, half));
      } else {
        row.top = max_of_bits<Scores::kPerRow + 1>([&](int i) {
          return i < Scores::kPerRow ? scores.at(half, i) : bit_cast<float>(row.top);
        });
        is_past |= row.top > row.limit;
      }
    }
    return any_lane(is_past);
  }

  // With bf16, makes a row's reference its maximum. Returns the factor for its sums.
  MLA_DEVICE float raise_reference(Row& row, float tile_max) const {
    const float reference = fmaxf(row.softmax.reference, tile_max);
    const float factor = row.softmax.move_reference(reference);
    row.rounded_sum *= factor;
    const float limit = (reference + Rule::kCeiling) * fast_reciprocal(scale());
    // `top` misses a negative maximum, so a call that wants max logits has those from here.
    const bool may_lag = p_.max_logits.data != nullptr ? reference >= 0 : limit > 0;
    row.limit = may_lag && !is_huge(reference) ? bit_cast<int>(limit) : INT32_MIN;
    return factor;
  }

  MLA_DEVICE void move_references(Scores& scores, Row (&rows)[2], const Progress& progress) {
    const bool moves = is_past_limits(scores, rows);
    signal_pv(kRight, !progress.has_signaled);
    float factors[2] = {1, 1};
    if (moves) {
      TileLogits tiles[2];
      summarize_rows<Rule>({largest_logit(scores, 0), largest_logit(scores, 1)}, tiles);
      float row_maxima[2] = {rows[0].softmax.max_logit, rows[1].softmax.max_logit};
      if constexpr (Rule::kFalls)
        reduce_rows(row_maxima, [](float a, float b) { return fmaxf(a, b); });
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        auto& softmax = rows[half].softmax;
        factors[half] = Rule::kFalls ? softmax.advance(tiles[half], row_maxima[half])
                                     : raise_reference(rows[half], tiles[half].max);
        scores.center_row(half, softmax, scale());
      }
    }
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane_column() == 0) smem_.factors[cursor_.stage][own_row(half)] = factors[half];
    }
  }

  MLA_DEVICE void store_probabilities(Scores& scores, Row (&rows)[2]) {
    // Another warp's product may still be reading the RoPE keys that these replace.
    if constexpr (W::kHasRope) sync_warpgroup(kQkBarrier);
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      Fragment weights;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        Row& row = rows[word % 2];
        const int i = step * 4 + word / 2 * 2;
        const float low = row.softmax.add(scores.at(word % 2, i), scale());
        const float high = row.softmax.add(scores.at(word % 2, i + 1), scale());
        const uint32_t pair = weights.words[word] = T::encode_pair(low, high);
        if constexpr (kSumsRounded)
          row.rounded_sum += T::decode(static_cast<uint16_t>(pair)) + T::decode(pair >> 16);
      }
      store_fragment(
          fragment_address(smem_.ropes[cursor_.stage], thread_index() % kGroupThreads, step),
          weights);
    }
  }

  // Returns the lane's candidate for a row's max logit, which is the largest of these over the
  // row's lanes.
  MLA_DEVICE float max_logit(const Row& row) const {
    if constexpr (Rule::kFalls) return row.softmax.max_logit;
    const float reference = row.softmax.reference;
    return reference >= 0 ? bit_cast<float>(row.top) * scale() : reference;
  }

  // Finishes a split's softmax. At a break, the next tile's Q K^T publishes the last tile, as it
  // does inside a split. Otherwise that tile is published at once, and the normalizers follow with
  // the next Q tile or the stop.
  MLA_DEVICE void epilogue(Row (&rows)[2], OpenSplit& open, bool is_break) {
    if (!is_break) hand_over();
    float sums[2] = {rows[0].softmax.sum, rows[1].softmax.sum};
    float rounded[2] = {rows[0].rounded_sum, rows[1].rounded_sum};
    if constexpr (kSumsRounded) reduce_rows(rounded, [](float a, float b) { return a + b; });
    reduce_rows(sums, [](float a, float b) { return a + b; });
    float tops[2] = {max_logit(rows[0]), max_logit(rows[1])};
    if (p_.max_logits.data != nullptr)
      reduce_rows(tops, [](float a, float b) { return fmaxf(a, b); });
    // Lanes 0 and 1 of each four take one row each.
    const int half = lane_index() % 4;
    const Softmax mine = half == 0 ? Softmax{rows[0].softmax.reference, sums[0]}
                                   : Softmax{rows[1].softmax.reference, sums[1]};
    const float own_rounded = half == 0 ? rounded[0] : rounded[1];
    const float top = half == 0 ? tops[0] : tops[1];
    const int row = own_row(half);
    if (half >= 2) return;
    const RowEnd end =
        mine.finish(open.split.sink_logit(p_, row), kSumsRounded ? own_rounded : mine.sum);
    open.normalizers[row] = end.normalizer;
    open.lse2[row] = end.lse2;
    if (row < open.split.block.rows) open.split.store_statistics(p_, s_, row, end.lse2, top);
  }

  const Problem& p_;
  const Schedule& s_;
  SharedStorage& smem_;
  bool uses_tma_;
  Cursor cursor_;
  Fragment q_[kRegisterSteps];
};

}  // namespace mla::gpu::hopper
