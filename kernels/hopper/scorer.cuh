// The scorer role: S = Q K^T, the mask and the running softmax. It leaves each tile's
// probabilities and rescaling factors in the stage, and writes the LSE.
//
// Most of Q stays in registers. That leaves shared memory to the ring, and spares its bandwidth: a
// 64 x 64 wgmma with both operands there would use all of it.
#pragma once

#include "kernels/hopper/pipeline.cuh"

#ifndef MLA_HAND
#define MLA_HAND 30
#endif
#ifndef MLA_HANDL
#define MLA_HANDL -1
#endif

namespace mla::hopper {

template <class T, int kDqk>
class Scorer {
 public:
  MLA_DEVICE Scorer(const Problem& p, const Schedule& s, Shared& shared, bool uses_tma)
      : p_(p), s_(s), shared_(shared), uses_tma_(uses_tma) {}

  MLA_DEVICE void run() {
    for (int open = 0;; open = next_open_segment(open)) {
      wait_for(kLeft);
      uint32_t flags = label().flags;
      if ((flags & TileLabel::kStop) != 0) break;
      take_queries();
      cursor_ = cursor_.next();

      Softmax rows[2];
      while ((flags & TileLabel::kLast) == 0) {
        Scores scores;
        multiply(scores);
        flags = apply_mask(scores, shared_.segments[open].segment);
        exponentiate(scores, rows);
        store_probabilities(scores);
        cursor_ = cursor_.next();
      }
      finish(rows, shared_.segments[open]);
    }
    cursor_ = cursor_.next();
    hand_over_both();
  }

 private:
  using Scores = Accumulator<kTileKeys>;

  static constexpr bool kHasRope = kDqk > kMaxDv;
  static constexpr int kScorerBarrier = 1;

  // The product's steps run in the order that their keys arrive: RoPE, left, right.
  static constexpr int kSteps = kDqk / kMmaDepth;
  static constexpr int kFirstLeftStep = kHasRope ? kAtomSteps : 0;
  static constexpr int kFirstRightStep = kFirstLeftStep + kHalfCols / kMmaDepth;
  static constexpr int kRegisterSteps = 21;
  static_assert(kSteps - kRegisterSteps <= kHalfAtoms * kAtomSteps, "the rest of Q must fit q_rest");

  // The right accumulator gets a tile only this far into the next one's product. Its wgmmas then
  // run during this role's softmax, when the tensor cores would otherwise be idle.
  static constexpr int kHandOverStep = kSteps - 36 + MLA_HAND;

  // This lane's address for the `step`th 16 columns of the warp's rows.
  template <int kAtoms>
  MLA_DEVICE static uint32_t fragment_address(const Part<kAtoms>& part, int step) {
    const int row = warp_in_group() * kWarpRows + lane_index() % kWarpRows;
    const uint32_t first =
        shared_address(&part) + Part<kAtoms>::chunk_offset(row, lane_index() / kWarpRows);
    return (first ^ (step % kAtomSteps * kStepBytes)) + step / kAtomSteps * kAtomBytes;
  }

  // Calls `use` with the part of the current tile that holds a step, and the step within it.
  template <class Use>
  MLA_DEVICE auto at_step(int step, Use use) const {
    if (step < kFirstLeftStep) return use(shared_.ropes[cursor_.stage], step);
    return step < kFirstRightStep ? use(shared_.halves[cursor_.half(kLeft)], step - kFirstLeftStep)
                                  : use(shared_.halves[cursor_.half(kRight)], step - kFirstRightStep);
  }

  MLA_DEVICE TileLabel label() const {
    return bit_cast<TileLabel>(*reinterpret_cast<const uint4*>(&shared_.labels[cursor_.stage]));
  }

  MLA_DEVICE void wait_for(Side side) { shared_.loaded[cursor_.stage][side].wait(cursor_.parity); }

  // These pass on the previous tile.
  MLA_DEVICE void hand_over(Side side, bool condition) {
    shared_.scored[cursor_.previous_stage()][side].arrive_if(condition && lane_index() == 0);
  }

  MLA_DEVICE void hand_over_both() {
    __syncwarp();
    hand_over(kLeft, true);
    hand_over(kRight, true);
  }

  MLA_DEVICE void take_queries() {
    wait_for(kRight);
    // Last step first: copies to q_rest pass through registers that are not yet taken.
    MLA_UNROLL
    for (int step = kSteps - 1; step >= 0; --step) {
      const Fragment fragment = load_fragment(
          at_step(step, [](const auto& part, int within) { return fragment_address(part, within); }));
      if (step < kRegisterSteps) {
        q_[step] = fragment;
      } else {
        store_fragment(fragment_address(shared_.q_rest, step - kRegisterSteps), fragment);
      }
    }
    fence_async_proxy();
    sync_warpgroup<kScorerBarrier>();
  }

  MLA_DEVICE void multiply(Scores& scores) {
    if (MLA_HANDL < 0) hand_over(kLeft, true);
    // If memory is what we wait for, the previous tile should be on its way back meanwhile.
    const bool ready = shared_.loaded[cursor_.stage][kRight].completed(cursor_.parity);
    if (MLA_HANDL >= 0) hand_over(kLeft, !ready);
    hand_over(kRight, !ready);
    bool gathered = false;
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step == 0 || step == kFirstRightStep) {
        wait_for(step == 0 ? kLeft : kRight);
        // Gathered rows are ordinary writes. The fence is too slow to take for every tile.
        if (step == 0) gathered = !uses_tma_ || !label().all_present();
        if (gathered) fence_async_proxy();
        begin_mmas();
      }
      const Descriptor keys =
          at_step(step, [](const auto& part, int within) { return operand(part, within); });
      if (step == 0) {
        mma_assign<T>(scores, q_[step], keys);
      } else if (step < kRegisterSteps) {
        mma_add<T>(scores, q_[step], keys);
      } else {
        mma_add<T>(scores, operand(shared_.q_rest, step - kRegisterSteps), keys);
      }
      if (step == MLA_HANDL) hand_over(kLeft, ready);
      if (step == kHandOverStep) hand_over(kRight, ready);
    }
    finish_mmas();
    scores.pin();
  }

  // Returns the tile's flags.
  MLA_DEVICE uint32_t apply_mask(Scores& scores, const Segment& segment) const {
    const TileLabel tile = label();
    if (tile.all_present() && (tile.flags & TileLabel::kMasked) == 0) return tile.flags;

    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int count = greater(segment.visible_end(p_, accumulator_row(half)) - tile.first_key, 0);
      const uint64_t hidden = count < kTileKeys ? ~uint64_t{0} << count : 0;
      const uint64_t seen = (tile.present_bits() & ~hidden) >> lane_column();
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i) {
        if ((seen >> value_column(i) & 1) == 0) scores.at(half, i) = -kInfinity;
      }
    }
    return tile.flags;
  }

  // Each lane keeps its own part of a row's sum until the segment ends.
  MLA_DEVICE void exponentiate(Scores& scores, Softmax (&rows)[2]) {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      float top = scores.at(half, 0);
      MLA_UNROLL
      for (int i = 1; i < Scores::kPerRow; ++i) top = fmaxf(top, scores.at(half, i));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      const float factor = rows[half].raise_max(top * p_.scale_log2);
      if (lane_column() == 0) shared_.factors[cursor_.stage][accumulator_row(half)] = factor;
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i) {
        scores.at(half, i) = rows[half].add(scores.at(half, i), p_.scale_log2);
      }
    }
  }

  MLA_DEVICE void store_probabilities(const Scores& scores) {
    // Another warp's product may still be reading the RoPE keys that these replace.
    if constexpr (kHasRope) sync_warpgroup<kScorerBarrier>();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      Fragment fragment;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int first = (step * 4 + word) * 2;
        fragment.words[word] = T::encode_pair(scores.values[first], scores.values[first + 1]);
      }
      store_fragment(fragment_address(shared_.ropes[cursor_.stage], step),
                     fragment);
    }
    fence_async_proxy();
    __syncwarp();
  }

  MLA_DEVICE void finish(Softmax (&rows)[2], OpenSegment& open) {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows[half].sum += __shfl_xor_sync(kAllLanes, rows[half].sum, 1);
      rows[half].sum += __shfl_xor_sync(kAllLanes, rows[half].sum, 2);
    }
    // Lanes 0 and 1 of each four take one row each.
    const int half = lane_index() % 4;
    const Softmax mine = half == 0 ? rows[0] : rows[1];
    const int row = accumulator_row(half);
    if (half < 2) open.normalizers[row] = mine.normalizer();
    if (half < 2 && row < open.segment.block.rows) open.segment.store_lse(p_, s_, row, mine.lse2());
    hand_over_both();
  }

  const Problem& p_;
  const Schedule& s_;
  Shared& shared_;
  bool uses_tma_;
  Cursor cursor_;
  Fragment q_[kRegisterSteps];
};

}  // namespace mla::hopper
