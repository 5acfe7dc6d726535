// The pipelines that join a prefill producer to its consumers, and everything else in smem.
//
// A work item's Q tile and then its K tiles go through one ring of stages, and its V tiles through
// another. Each stage goes
//   producer --full--> consumers --empty--> producer
// where an arrow is a barrier. A label is published with its stage of the K ring, and a work item
// with its Q tile.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/gpu/sm90/wgmma.cuh"
#include "kernels/hopper/tensor_map.hpp"

namespace mla::gpu::hopper::prefill {

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

// A tile is two boxes of keys, which need not be neighbours.
inline constexpr int kTileBoxes = 2;
inline constexpr int kTileRows = kTileBoxes * kBoxRows;
static_assert(kBoxRows == kBlockTokens && kBoxRows == kMmaRows,
              "a box is a block, and a warpgroup's queries");

template <int kCols>
struct Tile {
  static constexpr int kAtoms = kCols / kAtomCols;
  static constexpr int kBoxBytes = kBoxRows * kAtomRowBytes;

  Part<1, kTileRows> columns[kAtoms];

  // across() is the operand from column 16 * step, for K. down() is the operand from row 16 * step,
  // for V.
  MLA_DEVICE Descriptor across(int step) const {
    return whole() + (step / kAtomSteps * sizeof(columns[0]) + step % kAtomSteps * kStepBytes);
  }
  MLA_DEVICE Descriptor down(int step) const { return whole() + step * kMmaDepth * kAtomRowBytes; }

  MLA_DEVICE Descriptor whole() const {
    return {smem_address(columns), kAtomBytes, sizeof(columns[0])};
  }
};

// Consecutive queries of one head. They are the last `rows` rows of the Q tile.
struct WorkItem {
  RowIndex first;
  int rows;
  Visibility visibility;
};

struct alignas(16) Label {
  enum Kind : int { kKeys, kMaskedKeys, kQueries, kStop };

  Kind kind;
  int end[kTileBoxes];        // the position after the last row of each box
  int16_t count[kTileBoxes];  // the valid rows at the end of each box; the rest are zeros
};

struct Maps {
  // q[1] and k[1] map a row's last atom, which may be in a buffer of its own.
  RowMap q[2];
  RowMap k[2];
  RowMap v;
};

// The shapes of a kernel variant. With block lists, no two consumers want the same keys, so each
// has a pipeline of its own.
template <int kKeyCols, int kValueCols, bool kIsListed>
struct Shape {
  static constexpr int kDqk = kKeyCols;
  static constexpr int kDv = kValueCols;
  static constexpr bool kListed = kIsListed;
  static constexpr int kPipelines = kListed ? kConsumers : 1;
  static constexpr int kPipelineConsumers = kConsumers / kPipelines;
  static constexpr int kItemRows = kPipelineConsumers * kMmaRows;

  // The columns of Q that a consumer keeps in registers. Any more stay in smem.
  static constexpr int kHeldCols = kListed && kDqk > 2 * kAtomCols ? kAtomCols
                                                                   : min(kDqk, 2 * kAtomCols);
  using Rest =
      Part<max((kDqk - kHeldCols) / kAtomCols, 1), kDqk == kHeldCols ? kBandRows : kItemRows>;

  // There are as many stages as fit smem. Any room left over goes to one more K stage if that fits,
  // or else to a V stage.
  static constexpr int kRoom =
      (kMaxSmemBytes / kPipelines - kAtomBytes - sizeof(Rest)) / (kTileRows * kValueBytes);
  static constexpr int kPairs = min(kRoom / (kDqk + kDv), 4);
  static constexpr int kSpare = kRoom - kPairs * (kDqk + kDv);
  static constexpr int kKeySlots = kPairs + (kSpare >= kDqk ? 1 : 0);
  static constexpr int kValueSlots = kPairs + (kSpare < kDqk && kSpare >= kDv ? 1 : 0);
  // Every K stage can hold a work item's Q while one item is in the mainloop and one in the
  // epilogue.
  static constexpr int kOpenItems = kKeySlots + 2;

  template <int kSlots>
  struct Barriers {
    Barrier full[kSlots];
    Barrier empty[kSlots];

    MLA_DEVICE void init() {
      MLA_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        full[slot].init(1);
        empty[slot].init(kPipelineConsumers * kGroupThreads);
      }
    }
  };

  struct Pipeline {
    Tile<kDqk> keys[kKeySlots];
    Tile<kDv> values[kValueSlots];
    Rest q_rest;
    Label labels[kKeySlots];
    WorkItem items[kOpenItems];
    Barriers<kKeySlots> key_ring;
    Barriers<kValueSlots> value_ring;
  };
  static_assert(kPipelines * sizeof(Pipeline) <= kMaxSmemBytes, "the pipelines must fit one SM");
};

}  // namespace mla::gpu::hopper::prefill
