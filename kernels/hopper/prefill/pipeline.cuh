// The pipelines that join a prefill producer to its consumers, and everything else in smem.
//
// A work item's Q tile and then its K tiles go through one ring of stages, and its V tiles through
// another. Each stage goes
//   producer --full--> consumers --empty--> producer
// where an arrow is a barrier. A label is published with its stage of the K ring, and a work item
// with its Q tile.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/hopper/row_tile.cuh"

namespace mla::gpu::hopper::prefill {

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

static_assert(kBoxRows == kBlockTokens && kBoxRows == kMmaRows,
              "a box is a block, and a warpgroup's queries");

// A tile is one or two TMA boxes of keys, which need not be neighbours.
inline constexpr int kMaxTileBoxes = 2;

// Consecutive queries of one head, against one split of their keys. They are the last `rows` rows
// of the Q tile.
struct WorkItem {
  RowIndex first;
  int rows;
  int split;
  int head;  // first.head is that of the results, which in a split call is not the same
  Visibility visibility;
};

struct alignas(16) Label {
  enum Kind : int { kKeys, kMaskedKeys, kQueries, kStop };

  Kind kind;
  int end[kMaxTileBoxes];        // the position after the last row of each box
  uint8_t count[kMaxTileBoxes];  // the valid rows at the end of each box; the rest are zeros
  bool has_bias;                 // false if the call's bias is 0 throughout the tile
};

struct Maps {
  RowMaps q;
  RowMaps k;
  RowMap v;
};

// Holds 256 bytes of each query's row of a bias, and that row's address: see bias.cuh.
struct BiasTile : Part<2, kConsumers * kMmaRows> {
  const char* rows[kConsumers * kMmaRows];
};
struct NoBiasTile {};

// What a variant takes besides a mask.
enum class Extra { kNothing, kBlockLists, kBias, kSoftcap };

// The shapes of a kernel variant, which also serves narrower calls, since TMA pads their rows with
// zeros. With block lists, no two consumers want the same keys, so each has a pipeline of its own.
template <int kKeyCols, int kValueCols, Extra kExtra>
struct Shape {
  static constexpr int kDqk = kKeyCols;
  static constexpr int kDv = kValueCols;
  static constexpr bool kListed = kExtra == Extra::kBlockLists;
  static constexpr bool kBiased = kExtra == Extra::kBias;
  static constexpr bool kCapped = kExtra == Extra::kSoftcap;
  static constexpr int kPipelines = kListed ? kConsumers : 1;
  static constexpr int kPipelineConsumers = kConsumers / kPipelines;
  static constexpr int kItemRows = kPipelineConsumers * kMmaRows;

  // An output of over 128 columns leaves registers for the scores of only one box.
  static constexpr int kTileBoxes = kDv > 2 * kAtomCols ? 1 : kMaxTileBoxes;
  static constexpr int kTileRows = kTileBoxes * kBoxRows;
  static_assert(!kListed || kTileBoxes == kMaxTileBoxes,
                "block lists are written for tiles of two boxes");
  using KeyTile = RowTile<kDqk, kTileRows>;
  using ValueTile = RowTile<kDv, kTileRows>;
  // The stages of the K ring that a work item's Q takes.
  static constexpr int kQueryStages = ceil_div(kItemRows, kTileRows);

  // The columns of Q that a consumer keeps in registers: as many as O, the scores and P leave room
  // for. Any more stay in smem.
  static constexpr int kOperandRegisters = kBiased || (kListed && kDqk > 2 * kAtomCols) ? 176 : 192;
  static constexpr int kHeldCols = min(kDqk, 4 * kOperandRegisters - 2 * kDv - 3 * kTileRows);
  using Rest =
      Part<max((kDqk - kHeldCols) / kAtomCols, 1), kDqk == kHeldCols ? kBandRows : kItemRows>;

  // There are as many stages as fit smem. Any room left over goes to one more K stage if that fits,
  // or else to a V stage.
  static constexpr size_t kRoom =
      kMaxSmemBytes / kPipelines - kAtomBytes - sizeof(Rest) - (kBiased ? sizeof(BiasTile) : 0);
  static constexpr int kPairs = min<int>(kRoom / (sizeof(KeyTile) + sizeof(ValueTile)), 4);
  static constexpr size_t kSpare = kRoom - kPairs * (sizeof(KeyTile) + sizeof(ValueTile));
  static constexpr int kKeySlots = kPairs + (kSpare >= sizeof(KeyTile) ? 1 : 0);
  static constexpr int kValueSlots =
      kPairs + (kSpare < sizeof(KeyTile) && kSpare >= sizeof(ValueTile) ? 1 : 0);
  // Every K stage can hold a work item's Q while one item is in the mainloop and one in the
  // epilogue.
  static constexpr int kOpenItems = kKeySlots + 2;

  struct Pipeline {
    KeyTile keys[kKeySlots];
    ValueTile values[kValueSlots];
    Rest q_rest;
    [[no_unique_address]] std::conditional_t<kBiased, BiasTile, NoBiasTile> bias;
    Label labels[kKeySlots];
    WorkItem items[kOpenItems];
    StageBarriers<kKeySlots> key_ring;
    StageBarriers<kValueSlots> value_ring;
  };
  static_assert(kPipelines * sizeof(Pipeline) <= kMaxSmemBytes, "the pipelines must fit one SM");
};

}  // namespace mla::gpu::hopper::prefill
