// The second launch of hopper_sparse_backward. For each tile, a warpgroup has 64 keys: it finds
// their dS and P in registers, sums their gradients over all the heads, and adds those to the
// KeySums.
//
// d_q has too many columns for the registers. So dS goes to the block's scratch memory, and after a
// barrier each warpgroup sums d_q for 64 heads, three slices of columns at a time.
//
// In the fast mode the keys' sums are floats, and dS has one term.
#pragma once

#include "kernels/hopper/float_sums.cuh"
#include "kernels/hopper/sparse_backward/pipeline.cuh"

namespace mla::gpu::hopper::sparse_backward {

// A tile's dS in the scratch, as the A operands of d_q. A row's dS sums to about 0, so what its
// keys have in common cancels in d_q. The rounding of dS would not, and a second term makes up for
// that.
struct StoredTile {
  Chunk fragments[2][kSideSteps][kThreads];  // by term, 16 keys, and the thread that multiplies it
};

// The fast mode's sums, in the room of the KeySums. They fit if a key has at least an atom.
MLA_INLINE FloatSums as_floats(const KeySums& sums) {
  return {reinterpret_cast<Quad*>(sums.words), sums.slots * sums.heads,
          ceil_div(sums.width, int{kAtomCols})};
}

template <bool kIsFast>
class Gradients {
 public:
  MLA_DEVICE Gradients(const AttentionBackward& b, const WorkItem& item, StoredTile* stored)
      : b_(b), p_(b.p), item_(item), stored_(stored) {}

  MLA_DEVICE void run() {
    if (const int head = thread_index(); head < kSide)
      smem().factors[head] =
          head < item_.heads() ? b_.factors[b_.row_number(item_.locate(head))] : RowFactors{};
    sum_keys();
    wait_for_bulk_reads();
    __syncthreads();
    sum_queries();
  }

 private:
  using Sums = Accumulator<kAtomCols>;
  using Operands = Fragment[kSideSteps];

  MLA_DEVICE static void pin(Operands& operands) {
    MLA_UNROLL
    for (int i = 0; i < 4 * kSideSteps; ++i) materialize(operands[i / 4].words[i % 4]);
  }

  // A tile takes the heads' slices twice: with the keys' for S and dP, and then alone.
  MLA_DEVICE void sum_keys() {
    const int slices = item_.slices();
    StageStream stream(2 * item_.tiles(), slices, [&](Stage& stage, int turn, int slice) {
      item_.copy(stage[kQ], kQ, 0, slice);
      item_.copy(stage[kDOut], kDOut, 0, slice);
      if (turn % 2 == 0) item_.copy(stage[kK], kK, turn / 2, slice);
    });
    MLA_NO_UNROLL
    for (int tile = 0; tile < item_.tiles(); ++tile) {
      const OwnSum keys[2] = {sum_of(tile * kSide + own_row(0)), sum_of(tile * kSide + own_row(1))};
      Operands d_scores;
      Operands weights;
      PairProducts products;
      products.multiply<true>(stream, slices);
      differentiate_softmax(products, tile, d_scores, weights);
      MLA_NO_UNROLL
      for (int slice = 0; slice < slices; ++slice) {
        const Stage& stage = stream.take();
        Sums sums;
        sums.clear();
        sums.pin();
        wgmma_fence();
        MLA_UNROLL
        for (int step = 0; step < kSideSteps; ++step) {
          mma_add<Bf16, true>(sums, d_scores[step], stage[kQ].down(step, 0));
          mma_add<Bf16, true>(sums, weights[step], stage[kDOut].down(step, 0));
        }
        wgmma_commit();
        stream.refill();
        wgmma_wait();
        sums.pin();
        add_to_keys(sums, keys, slice * kAtomCols);
      }
    }
  }

  struct KeySum {
    uint64_t* words;  // null if the key is absent, or its gradient is NaN anyway
    FixedPoint fixed;
  };

  // In the fast mode it is the key's row, or -1 if it is absent.
  using OwnSum = std::conditional_t<kIsFast, int64_t, KeySum>;

  MLA_DEVICE OwnSum sum_of(int key) const {
    const int64_t row = item_.sums_row(key);
    if constexpr (kIsFast) {
      return row;
    } else {
      const FixedPoint fixed(row >= 0 ? *b_.sums.bound(row, KeySums::kKey) : 0);
      return {row >= 0 && fixed.is_finite() ? b_.sums.sums(row, KeySums::kKey) : nullptr, fixed};
    }
  }

  // Rounds a tile's dS, with the softmax scale, and its P. It also stores dS.
  MLA_DEVICE void differentiate_softmax(PairProducts& products, int tile, Operands& d_scores,
                                        Operands& weights) const {
    const char* const* keys = smem().keys + tile * kSide;
    const bool is_present[2] = {keys[own_row(0)] != nullptr, keys[own_row(1)] != nullptr};
    MLA_UNROLL
    for (int step = 0; step < kSideSteps; ++step) {
      float* own_weights = products.scores.values + step * 8;
      float* own_d_scores = products.dp.values + step * 8;
      MLA_UNROLL
      for (int i = 0; i < 8; ++i) {
        const RowFactors head =
            smem().factors[step * kMmaDepth + lane_column() + i / 4 * 8 + i % 2];
        own_weights[i] =
            is_present[i / 2 % 2] ? head.exponent.weight(own_weights[i], p_.scale_log2) : 0;
        own_d_scores[i] =
            head.mean.d_score(own_weights[i], own_d_scores[i]) * (p_.scale_log2 * kLn2);
      }
      weights[step] = products.scores.fragment<Bf16>(step);
      d_scores[step] = products.dp.fragment<Bf16>(step);
      MLA_UNROLL
      for (int i = 0; i < 8; ++i)
        own_d_scores[i] -= PairsOf<Bf16>::decode_pair(d_scores[step].words[i / 2]).at[i % 2];
      // This warp's keys are one step of d_q's depth, and these heads are one warp's rows.
      const auto store = [&](int term, const Fragment& fragment) {
        store_chunk(&stored_[tile].fragments[term][thread_index() / kWarpLanes]
                                            [step * kWarpLanes + lane_index()],
                    bit_cast<Chunk>(transposed(fragment)), kEvictFirst);
      };
      store(0, d_scores[step]);
      if constexpr (!kIsFast) store(1, products.dp.fragment<Bf16>(step));
    }
    pin(d_scores);
    pin(weights);
  }

  MLA_DEVICE void add_to_keys(Sums& sums, const int64_t (&rows)[2], int first_col) const {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (rows[half] >= 0) as_floats(b_.sums).add(rows[half], first_col / kAtomCols, sums, half);
    }
  }

  // A warp lays out eight keys' terms in smem at a time, and TMA adds each key's to its sums.
  MLA_DEVICE void add_to_keys(Sums& sums, const KeySum (&keys)[2], int first_col) const {
    auto& terms = smem().terms[thread_index() / 4];
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      wait_for_bulk_reads();
      __syncwarp();
      MLA_UNROLL
      for (int i = 0; i < Sums::kPerRow; i += 2)
        terms[(lane_column() + value_column(i)) / 2] = {
            keys[half].fixed.encode(sums.at(half, i)),
            keys[half].fixed.encode(sums.at(half, i + 1))};
      fence_async_proxy();
      __syncwarp();
      if (lane_column() == 0 && keys[half].words != nullptr)
        bulk_add(keys[half].words + first_col, smem_address(terms),
                 min(p_.d_qk - first_col, int{kAtomCols}) * int{sizeof(uint64_t)}, kEvictFirst);
    }
  }

  MLA_DEVICE void sum_queries() const {
    const int rounds = ceil_div(item_.slices(), int{kStageSlices});
    StageStream stream(item_.tiles() > 0 ? rounds : 0, item_.tiles(),
                       [&](Stage& stage, int round, int tile) {
                         MLA_UNROLL
                         for (int i = 0; i < kStageSlices; ++i)
                           item_.copy(stage[i], kK, tile, round * kStageSlices + i);
                       });
    MLA_NO_UNROLL
    for (int round = 0; round < rounds; ++round) {
      Sums sums[kStageSlices];
      Operands terms[2];
      const auto load = [&](int term, int tile) {
        MLA_UNROLL
        for (int step = 0; step < kSideSteps; ++step)
          terms[term][step] = bit_cast<Fragment>(load_chunk(
              &stored_[tile].fragments[kIsFast ? 0 : term][step][thread_index()], kEvictFirst));
      };
      const auto add = [&](int term, const Stage& stage) {
        pin(terms[term]);
        wgmma_fence();
        MLA_UNROLL
        for (int i = 0; i < kSideSteps * kStageSlices; ++i)
          mma_add<Bf16, true>(sums[i % kStageSlices], terms[term][i / kStageSlices],
                              stage[i % kStageSlices].down(i / kStageSlices, 0));
        wgmma_commit();
      };
      const auto wait = [&] {
        wgmma_wait();
        MLA_UNROLL
        for (Sums& own : sums) own.pin();
      };
      MLA_UNROLL
      for (Sums& own : sums) {
        own.clear();
        own.pin();
      }
      // Each term is loaded while the one before is multiplied. In the fast mode that is the one of
      // the tile before.
      const int last = item_.tiles() - 1;
      load(0, 0);
      MLA_NO_UNROLL
      for (int tile = 0; tile <= last; ++tile) {
        const Stage* stage = &stream.take();
        add(0, *stage);
        load(1, kIsFast ? min(tile + 1, last) : tile);
        stream.refill();
        wait();
        if constexpr (kIsFast) {
          if (++tile > last) continue;
          stage = &stream.take();
        }
        add(1, *stage);
        load(0, min(tile + 1, last));
        if constexpr (kIsFast) stream.refill();
        wait();
      }
      MLA_UNROLL
      for (int i = 0; i < 2 * kStageSlices; ++i) {
        const int head = own_row(i % 2);
        const int col = (round * kStageSlices + i / 2) * kAtomCols;
        sums[i / 2].store_row<Bf16>(i % 2, 1, b_.d_q.row(item_.locate(head)) + col * kValueBytes,
                                    head < item_.heads() ? p_.d_qk - col : 0);
      }
    }
  }

  const AttentionBackward& b_;
  const Problem& p_;
  const WorkItem& item_;
  StoredTile* stored_;
};

}  // namespace mla::gpu::hopper::sparse_backward
