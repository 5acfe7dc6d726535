// The pipeline that joins the kernel's warpgroups, and everything else in smem.
//
// Each split sends its Q tile and then its KV tiles through the pipeline. Each side (half) of a
// tile goes
//   producer --full--> QK consumer --p_full--> that side's PV consumer --empty--> producer
// where an arrow is a barrier. The RoPE part and the label are loaded with the left side, and are
// free once both sides are. A fourth barrier, `pv_turn`, protects no data: with it the QK consumer
// tells a PV consumer when to use the tensor cores. The swap-AB kernel does not use it.
//
// Three tiles are in flight, but a left half is released early, so five halves of smem hold them. A
// tile's right half reuses the left half of the tile two before, and its left half reuses the right
// half of the tile three before.
#pragma once

#include "kernels/hopper/fused_combine.cuh"
#include "kernels/hopper/swap_ab_softmax.cuh"

namespace mla::gpu::hopper {

// kPagedMasked is for calls with a bias. With kListed, every row sees every key of a tile.
// kUnited is for unions of lists, whose tiles are all masked.
enum class Keys { kPaged, kPagedMulticast, kPagedMasked, kListed, kUnited };

MLA_INLINE constexpr bool has_lists(Keys keys) { return keys >= Keys::kListed; }

MLA_INLINE constexpr int cluster_blocks_of(Keys keys) {
  return keys == Keys::kPagedMulticast ? 2 : 1;
}

// The widths of a kernel variant's tiles. With kIsPadded a call may be narrower, and the producer
// fills the rest of each part with zeros.
template <int kLatentCols, bool kHasRopeAtom, bool kPads>
struct Widths {
  static constexpr bool kHasRope = kHasRopeAtom;
  static constexpr bool kIsPadded = kPads;
  static constexpr int kDv = kLatentCols;
  static constexpr int kDqk = kDv + (kHasRope ? kAtomCols : 0);
  static constexpr int kHalfCols = kDv / kSides;
  using Half = Part<kHalfCols / kAtomCols>;

  // The steps of Q K^T run in the order that their keys arrive: RoPE, left, right.
  MLA_INLINE static constexpr int first_step(Side side) {
    return (kDqk - kDv + side * kHalfCols) / kMmaDepth;
  }
};

inline constexpr int kStages = 3;
inline constexpr int kHalves = kStages * kSides - 1;

// The splits that can be in flight. While the PV consumers write out one, they have released the Q
// tile of the next, each stage can hold the start of another, and one more can wait for a stage.
inline constexpr int kOpenSplits = kStages + 3;

struct OpenSplit {
  Destination split;
  // The QK consumer publishes these with the split's last tile at a break, and otherwise with the
  // tile after it.
  alignas(8) float normalizers[kMmaRows];
  float lse2[kMmaRows];
};

// A block's query rows fill the first 8 rows of every warp before the second 8, so that the
// epilogue of up to 32 rows takes half the time.
inline constexpr int kHalfRows = kMmaRows / 2;

MLA_DEVICE int block_row(int warp, int half, int in_band) {
  return half * kHalfRows + warp * kBandRows + in_band;
}

// Returns the block row of one of the two accumulator rows that a thread has.
MLA_DEVICE int own_row(int half) { return block_row(warp_in_group(), half, lane_index() / 4); }

// A warpgroup's pipeline state.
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
// The first of two named barriers, one for each swap-AB PV consumer.
inline constexpr int kFirstSideBarrier = 4;

// The smem that the swap-AB kernel has in place of q_rest.
struct SwapAbStorage {
  Part<kMaxDqk / kAtomCols, kSwapAbRows> q;
  SoftmaxTables<kSwapAbRows, 2> softmax;
  // Each warp's largest magnitude in each row of a partial result.
  Vector<float, kGroupWarps> magnitudes[kOpenSplits][kSides][kSwapAbRows];
  bool has_factors[kStages];
};

struct SharedStorage {
  HalfPart halves[kHalves];
  // RoPE keys are dead once the scores are computed, so the probabilities take their place.
  RopePart ropes[kStages];
  union {
    HalfPart q_rest;  // the columns of Q that do not fit the QK consumer's registers
    SwapAbStorage swap_ab;
  };

  Staging stagings[kSides * kGroupWarps];
  FusedCombine fused_combine;
  PlanCheck plan_check;

  TileLabel labels[kStages];
  uint64_t seen[kStages][kMmaRows];  // each row's mask bits, if the label has kMasked
  // The factors by which the PV consumers rescale O before adding the tile.
  alignas(8) float factors[kStages][kMmaRows];
  OpenSplit splits[kOpenSplits];
  RowMasks row_masks;
  bool has_prologue_queries;  // the QK consumer has loaded the first split's Q
  // A PV consumer has loaded a warp's rows of the first KV tile.
  bool has_prologue_keys[kGroupWarps];

  Barrier prologue_issued;  // protects the two flags above
  Barrier full[kStages][kSides];
  Barrier p_full[kStages];
  Barrier pv_turn[kStages][kSides];
  // With multicast, counts both blocks, since each writes to the other's smem.
  Barrier empty[kStages][kSides];

  const char* mask_values[kStages];  // see MaskTile; set if the label has kMixed

  // Returns the room of a tile's side as a half of the variant's width.
  template <class W>
  MLA_DEVICE W::Half& half(Cursor at, int side) {
    return reinterpret_cast<W::Half&>(halves[at.half(side)]);
  }

  // Arrivals from the other block of a cluster, and those on pv_turn, are one for each warp.
  // `prologue_groups` is the number of warpgroups that issue prologue loads.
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
    plan_check.init();
    publish_barriers();
  }
};

// Calls `use` with the tile part that holds a step of Q K^T, and with the step's index within that
// part.
template <class W, class Use>
MLA_DEVICE auto at_step(SharedStorage& smem, Cursor at, int step, Use use) {
  if (step < W::first_step(kLeft)) return use(smem.ropes[at.stage], step);
  const Side side = step < W::first_step(kRight) ? kLeft : kRight;
  return use(smem.half<W>(at, side), step - W::first_step(side));
}

template <class W>
MLA_DEVICE Descriptor key_operand(SharedStorage& smem, Cursor at, int step) {
  return at_step<W>(smem, at, step,
                    [](const auto& part, int within) { return operand(part, within); });
}

// Keeps a hidden key's NaN or infinity out of P V, where its weight of 0 would give NaN in every
// row. Such a key makes its scores NaN or infinite too. So if any thread's scores of a masked tile
// are, this replaces the tile's bad values by 0. A row that sees the key still has its score. The
// whole QK consumer must call it, before it masks the scores.
template <class T, class W>
MLA_DEVICE void clear_bad_values(SharedStorage& smem, Cursor at, bool are_scores_finite) {
  if (!any_in_warpgroup<kQkBarrier>(!are_scores_finite)) [[likely]]
    return;
  constexpr uint32_t kExponent = std::is_same_v<T, Bf16> ? 0x7f80 : 0x7c00;
  constexpr int kValues = kTileKeys * W::kHalfCols;
  MLA_NO_UNROLL
  for (int i = unhoisted_thread_in_group(); i < kSides * kValues; i += kGroupThreads) {
    uint16_t& value = reinterpret_cast<uint16_t*>(&smem.half<W>(at, i / kValues))[i % kValues];
    if ((value & kExponent) == kExponent) value = 0;
  }
}

// Returns the V operand of a half for keys 16 * step onward, from column `col`.
template <class Half>
MLA_DEVICE Descriptor value_operand(const Half& half, int col, int step) {
  return operand(half, col / kMmaDepth) + step * kMmaDepth / kBandRows * Half::kBandBytes;
}

static_assert(sizeof(SharedStorage) <= kMaxSmemBytes, "the pipeline must fit one SM");
static_assert(kTileKeys == kAtomCols, "a tile's probabilities must fit its RoPE part");

}  // namespace mla::gpu::hopper
