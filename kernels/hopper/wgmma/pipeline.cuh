// The ring that joins the kernel's roles, and everything else in shared memory.
//
// Each segment sends its queries and then its key tiles round the ring. Each side of a tile goes
//   loader --loaded--> scorer --scored--> that side's accumulator --freed--> loader
// where an arrow is a barrier. The RoPE part and the label are loaded with the left side, and are
// free once both sides are. A fourth barrier, `pv_turn`, protects no data: with it the scorer tells
// an accumulator when to take the tensor cores, in blocks that are not narrow.
//
// Three tiles are in flight, but a left half is done with early, so five halves hold them: a tile's
// right half reuses the left of the tile two before, and its left the right of the tile three
// before.
#pragma once

#include "kernels/hopper/fused_combine.cuh"
#include "kernels/hopper/swap_ab_softmax.cuh"

namespace mla::gpu::hopper {

inline constexpr int kStages = 3;
inline constexpr int kHalves = kStages * kSides - 1;

// While the accumulators write out one segment, they have passed on the queries of the next, each
// stage can hold the start of another, and one more can wait for a stage.
inline constexpr int kOpenSplits = kStages + 3;

struct OpenSplit {
  Destination split;
  // Published with the segment's last tile at a break, and else with the tile after.
  alignas(8) float normalizers[kMmaRows];
  float lse2[kMmaRows];
};

// A block's rows fill the first half of every warp's rows before the second, so that few rows are
// written out in half the time.
inline constexpr int kHalfRows = kMmaRows / 2;

MLA_DEVICE int block_row(int warp, int half, int in_band) {
  return half * kHalfRows + warp * kBandRows + in_band;
}

// One of the two that a thread has in its accumulators.
MLA_DEVICE int own_row(int half) { return block_row(warp_in_group(), half, lane_index() / 4); }

// A role's place in the ring.
struct Cursor {
  int stage = 0;
  int parity = 0;
  int left_half = 0;

  MLA_DEVICE int half(int side) const {
    const int index = left_half + side;
    return index < kHalves ? index : index - kHalves;
  }

  MLA_DEVICE Cursor next() const {
    const bool wraps = stage == kStages - 1;
    return {wraps ? 0 : stage + 1, wraps ? parity ^ 1 : parity, half(kSides)};
  }

  MLA_DEVICE int previous_stage() const { return stage == 0 ? kStages - 1 : stage - 1; }
  MLA_DEVICE int previous_parity() const { return stage == 0 ? parity ^ 1 : parity; }
};

MLA_DEVICE int next_open_split(int index) { return index + 1 < kOpenSplits ? index + 1 : 0; }

inline constexpr int kSwapAbRows = 16;
inline constexpr int kFirstSideBarrier = 4;  // of two, at which a narrow accumulator's warps meet

// What the roles of narrow/ have in place of the rest of Q.
struct SwapAbStorage {
  Part<kMaxDqk / kAtomCols, kSwapAbRows> q;
  SoftmaxTables<kSwapAbRows, 2> softmax;
  // Each warp's largest sum in each row of a partial result.
  Vector<float, kGroupWarps> magnitudes[kOpenSplits][kSides][kSwapAbRows];
  bool has_factors[kStages];
};

struct SharedStorage {
  HalfPart halves[kHalves];
  // RoPE keys are dead once the scores are computed, so the probabilities take their place.
  RopePart ropes[kStages];
  union {
    HalfPart q_rest;  // the columns of Q that do not fit in the scorer's registers
    SwapAbStorage swap_ab;
  };

  Staging stagings[kSides * kGroupWarps];
  FusedCombine fused_combine;

  TileLabel labels[kStages];
  uint64_t seen[kStages][kMmaRows];  // a bit for each key, with TileLabel::kMasked
  // By which the accumulators shrink before adding the tile.
  alignas(8) float factors[kStages][kMmaRows];
  OpenSplit splits[kOpenSplits];
  RowView views[kMmaRows];    // the loader's own
  bool has_prologue_queries;  // the scorer has fetched the first segment's
  bool
      has_prologue_keys[kGroupWarps];  // an accumulator has fetched a warp's part of its first tile

  Barrier prologue_issued;  // protects those two
  Barrier full[kStages][kSides];
  Barrier p_full[kStages];
  Barrier pv_turn[kStages][kSides];
  Barrier empty[kStages][kSides];  // counts both blocks of a pair, as each writes to the other

  // The other block of a pair, and a cue, arrive once for each warp. `prologue_groups` fetch ahead
  // of the loader.
  MLA_DEVICE void init_barriers(int cluster_blocks, int prologue_groups) {
    MLA_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      p_full[stage].init(kGroupThreads);
      MLA_UNROLL
      for (int side = 0; side < kSides; ++side) {
        full[stage][side].init(kGroupThreads);
        pv_turn[stage][side].init(kGroupWarps);
        empty[stage][side].init(kGroupThreads + kGroupWarps * (cluster_blocks - 1));
      }
    }
    prologue_issued.init(prologue_groups * kGroupThreads);
    publish_barriers();
  }
};

// The steps of Q K^T run in the order that their keys arrive: RoPE, left, right.
template <int kDqk>
MLA_INLINE constexpr int first_step(Side side) {
  return (kDqk - kMaxDv + side * kHalfCols) / kMmaDepth;
}

// Calls `use` with the part of a tile that holds a step, and the step within it.
template <int kDqk, class Use>
MLA_DEVICE auto at_step(const SharedStorage& smem, Cursor at, int step, Use use) {
  if (step < first_step<kDqk>(kLeft)) return use(smem.ropes[at.stage], step);
  const Side side = step < first_step<kDqk>(kRight) ? kLeft : kRight;
  return use(smem.halves[at.half(side)], step - first_step<kDqk>(side));
}

template <int kDqk>
MLA_DEVICE Descriptor key_operand(const SharedStorage& smem, Cursor at, int step) {
  return at_step<kDqk>(smem, at, step,
                       [](const auto& part, int within) { return operand(part, within); });
}

// The `step`th 16 keys of a half, from a column on.
MLA_DEVICE Descriptor value_operand(const HalfPart& half, int col, int step) {
  return operand(half, col / kMmaDepth) + step * kMmaDepth / kBandRows * HalfPart::kBandBytes;
}

static_assert(sizeof(SharedStorage) <= kMaxSmemBytes, "the ring must fit one SM");
static_assert(kTileKeys == kAtomCols, "a tile's probabilities must fit its RoPE part");

}  // namespace mla::gpu::hopper
