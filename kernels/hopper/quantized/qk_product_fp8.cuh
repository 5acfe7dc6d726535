// S^T = K Q^T for one tile with FP8 products: K and Q are both e4m3, and go to the tensor cores
// unconverted.
#pragma once

#include "kernels/hopper/quantized/qk_product.cuh"

namespace mla::gpu::hopper::quantized {

template <int kRows>
class Fp8QkProduct {
 public:
  using Queries = Part<kFp8Atoms, kRows>;

  // Loads Q into smem, with zeros for rows past the block's last. Ends with a warpgroup barrier.
  MLA_DEVICE static void store_queries(const Problem& p, const RowBlock& block, int warp,
                                       bool negates, Queries& q) {
    const int lane = unhoisted_lane_index();
    const auto row_of = [&](int i) {
      return warp * kWarpRows + i / kMaxAtoms * kBandRows + lane / 4;
    };
    Chunk chunks[kWarpBands * kMaxAtoms] = {};
    MLA_UNROLL
    for (int i = 0; i < kWarpBands * kMaxAtoms; ++i) {
      const char* codes = query_atom(p, p.q.row(block.locate(p, row_of(i))), i % kMaxAtoms, 8);
      if (row_of(i) < block.rows) chunks[i] = reinterpret_cast<const Chunk*>(codes)[lane % 4];
    }
    MLA_UNROLL
    for (int i = 0; i < kWarpBands * kMaxAtoms; ++i) {
      MLA_UNROLL
      for (uint32_t& word : chunks[i].at) word ^= negates ? 0x80808080U : 0;
      // Two atoms of codes fill the room of one of 16-bit values.
      const int atom = i % kMaxAtoms;
      const uint32_t offset =
          Queries::chunk_offset(row_of(i), atom % 2 * 4 + lane % 4) + atom / 2 * kAtomBytes;
      if (warp < kRows / kWarpRows) *reinterpret_cast<Chunk*>(q.bytes + offset) = chunks[i];
    }
    fence_async_proxy();
    sync_warpgroup(kQkBarrier);
  }

  // The constructor and run() are as in QkProduct, but run() signals the PV consumers once the last
  // keys have been read.
  MLA_DEVICE Fp8QkProduct(const char* rows, int lane, float scale, bool /*adds_gains*/)
      : codes_(smem_address(rows) + lane % kWarpRows * Reading<Format::kE4m3>::kPitch +
               lane / kWarpRows * kChunkBytes),
        scale_(scale) {}

  template <int kAtoms, class Cue, class Meanwhile>
  MLA_DEVICE KeyFactors run(const Queries& q, Accumulator<kRows>& scores, Cue signal_pv,
                            Meanwhile meanwhile) const {
    Fragment fragments[kAtoms * kSteps];
    const auto load = [&](int atom) {
      MLA_UNROLL
      for (int step = atom * kSteps; step < (atom + 1) * kSteps; ++step)
        fragments[step] = load_fragment(codes_ + step * kStepBytes);
    };
    MLA_UNROLL
    for (int atom = 0; atom < kAtomsAhead; ++atom) load(atom);
    MLA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      wgmma_fence();
      MLA_UNROLL
      for (int step = atom * kSteps; step < (atom + 1) * kSteps; ++step)
        mma_add_e4m3(scores, fragments[step], operand(q, step), step > 0);
      wgmma_commit();
      if (atom == kAtoms - kAtomsAhead) signal_pv();
      if (atom + kAtomsAhead >= kAtoms) continue;
      wgmma_wait<kPending>();
      load(atom + kAtomsAhead);
    }
    meanwhile();
    wgmma_wait();
    scores.pin();
    return {{scale_, scale_}, {}};
  }

 private:
  static constexpr int kSteps = kAtomCols / kStepBytes;  // the wgmma steps in an atom
  // The wgmmas of fewer rows end sooner, and leave registers for reading further ahead.
  static constexpr int kAtomsAhead = kRows > 2 * kWarpRows ? 3 : 5;
  static constexpr int kPending = 1;

  uint32_t codes_;
  float scale_;
};

}  // namespace mla::gpu::hopper::quantized
