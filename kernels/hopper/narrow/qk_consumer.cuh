// The swap-AB QK consumer for a block of 16 query rows: S^T = K Q^T, with both operands in smem.
//
// It publishes each tile at once and does not use the pv_turn barrier, since its wgmmas are too
// short to delay those of the PV consumers.
#pragma once

#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper::narrow {

template <class T, class W, Keys kKeys>
class QkConsumer {
  static constexpr bool kTakesMask = kKeys == Keys::kPagedMasked;

 public:
  MLA_DEVICE QkConsumer(const Problem& p, const Schedule& s, SharedStorage& smem, bool uses_tma)
      : p_(p), s_(s), smem_(smem), warp_(uniform(warp_in_group())), uses_tma_(uses_tma) {}

  MLA_DEVICE void mainloop() {
    uint32_t flags = wait_for_label().flags;
    if (has(flags, TileLabel::kStop)) publish();
    for (int open = 0; !has(flags, TileLabel::kStop); open = next_open_split(open)) {
      Softmax softmax(p_, smem_.swap_ab.softmax, warp_);
      if (!has(flags, TileLabel::kBreak)) take_queries();
      sync_warpgroup(kQkBarrier);
      for (bool is_first = true; !has(flags, TileLabel::kLast); is_first = false) {
        flags = take_tile(softmax, is_first);
        if (!has(flags, TileLabel::kBreak)) publish();
      }
      softmax.epilogue(s_, smem_.splits[open], 1, [&] {
        flags = has(flags, TileLabel::kBreak) ? TileLabel::kBreak : wait_for_label().flags;
        if (has(flags, TileLabel::kBreak | TileLabel::kStop)) publish();
      });
    }
  }

 private:
  using Softmax = SwapAbSoftmax<T, kSwapAbRows>;

  MLA_DEVICE static bool has(uint32_t flags, uint32_t flag) {
    return any_lane((flags & flag) != 0);
  }

  MLA_DEVICE void wait_for(Side side) { smem_.full[cursor_.stage][side].wait(cursor_.parity); }

  MLA_DEVICE TileLabel wait_for_label() {
    wait_for(kLeft);
    return smem_.labels[cursor_.stage].read();
  }

  MLA_DEVICE void publish() {
    fence_async_proxy();
    smem_.p_full[cursor_.stage].arrive();
    cursor_ = cursor_.next();
  }

  // Copies Q out of its pipeline stage. Two warps share each band of 8 rows, and band b lies where
  // the producer's warp b put it.
  MLA_DEVICE void take_queries() {
    wait_for(kRight);
    const int band = warp_ / 2;
    const int offset = unhoisted_thread_in_group() % (2 * kWarpLanes) * kChunkBytes;
    auto& q = smem_.swap_ab.q;
    Chunk chunks[W::kDqk / kAtomCols];
    MLA_UNROLL
    for (int atom = 0; atom < W::kDqk / kAtomCols; ++atom) {
      chunks[atom] = at_step<W>(smem_, cursor_, atom * kAtomSteps, [&](const auto& part, int step) {
        return *reinterpret_cast<const Chunk*>(part.bytes + band * kWarpBands * part.kBandBytes +
                                               step / kAtomSteps * kAtomBytes + offset);
      });
    }
    MLA_UNROLL
    for (int atom = 0; atom < W::kDqk / kAtomCols; ++atom)
      *reinterpret_cast<Chunk*>(q.bytes + band * q.kBandBytes + atom * kAtomBytes + offset) =
          chunks[atom];
    publish();
  }

  MLA_DEVICE void add_mask(MaskExtent extent, int lane, typename Softmax::Scores& scores) const {
    const MaskTile mask{smem_.mask_values[cursor_.stage], extent};
    MLA_UNROLL
    for (int i = 0; i < Softmax::Scores::kPerRow; ++i) {
      const MaskRow row = mask.row(p_, query_row(lane, i), warp_ * kWarpRows + lane / 4);
      MLA_UNROLL
      for (int half = 0; half < 2; ++half)
        scores.at(half, i) = gpu::add_mask(p_, scores.at(half, i), row.read(half * kBandRows));
    }
  }

  // Computes one tile's probabilities. Returns the tile's flags.
  MLA_DEVICE uint32_t take_tile(Softmax& softmax, bool is_first) {
    const int lane = unhoisted_lane_index();
    typename Softmax::ByRow offsets;
    softmax.read_offsets(lane, offsets);
    const TileLabel label = wait_for_label();
    // Gathered rows were not written by TMA, so wgmma needs a proxy fence.
    const bool is_gathered = !uses_tma_ || any_lane(!label.all_present());
    typename Softmax::Scores scores;
    MLA_UNROLL
    for (int step = 0; step < W::kDqk / kMmaDepth; ++step) {
      if (step == W::first_step(kRight)) wait_for(kRight);
      if (step == 0 || step == W::first_step(kRight)) {
        if (is_gathered) fence_async_proxy();
        wgmma_fence();
      }
      const Descriptor keys = key_operand<W>(smem_, cursor_, step);
      mma_add<T>(scores, keys, operand(smem_.swap_ab.q, step), step > 0);
    }
    wgmma_commit();
    wgmma_wait();
    scores.pin();

    if ((label.flags & TileLabel::kMasked) != 0 || !label.all_present()) [[unlikely]] {
      if (kKeys != Keys::kListed && (label.flags & TileLabel::kMasked) != 0)
        clear_bad_values<T, W>(smem_, cursor_, scores.is_finite(0) && scores.is_finite(1));
      softmax.apply_mask(label, smem_.seen[cursor_.stage], KeyOrder{true}, lane, scores);
    }
    if (kTakesMask && (label.flags & TileLabel::kMixed) != 0) add_mask(label.mask, lane, scores);
    const float scale = max(p_.scale_log2, kMinLogitScale);
    softmax.apply_softmax(lane, scores, {{scale, scale}, {}}, offsets, is_first,
                          label.present_bits() != 0, smem_.ropes[cursor_.stage],
                          smem_.swap_ab.has_factors[cursor_.stage], smem_.factors[cursor_.stage]);
    return label.flags;
  }

  const Problem& p_;
  const Schedule& s_;
  SharedStorage& smem_;
  int warp_;
  bool uses_tma_;
  Cursor cursor_;
};

}  // namespace mla::gpu::hopper::narrow
