// The rings that join a team's loader to its warpgroups, and everything else in shared memory.
//
// A job's queries and then its key tiles go round one ring, and its value tiles round another. Each
// slot goes  loader --loaded--> the team's warpgroups --freed--> loader,  where an arrow is a
// barrier. A label goes with its slot of the first ring, and a job with its queries.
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

  // From the `step`th 16 columns, and from the `step`th 16 rows.
  MLA_DEVICE Descriptor across(int step) const {
    return whole() + (step / kAtomSteps * sizeof(columns[0]) + step % kAtomSteps * kStepBytes);
  }
  MLA_DEVICE Descriptor down(int step) const { return whole() + step * kMmaDepth * kAtomRowBytes; }

  MLA_DEVICE Descriptor whole() const {
    return {smem_address(columns), kAtomBytes, sizeof(columns[0])};
  }
};

// Consecutive queries of one head. They are the last `rows` of their tile.
struct WorkItem {
  RowIndex first;
  int rows;
  Visibility visibility;
};

struct alignas(16) Label {
  enum Kind : int { kKeys, kMaskedKeys, kQueries, kStop };

  Kind kind;
  int end[kTileBoxes];        // the position after the last row of each box
  int16_t count[kTileBoxes];  // the rows before those are zeros
};

struct Maps {
  // The second of each two is for a row's last atom, which may be in a buffer of its own.
  RowMap q[2];
  RowMap k[2];
  RowMap v;
};

// With block lists, no two warpgroups want the same keys, so each is a team of its own.
template <int kKeyCols, int kValueCols, bool kIsListed>
struct Shape {
  static constexpr int kDqk = kKeyCols;
  static constexpr int kDv = kValueCols;
  static constexpr bool kListed = kIsListed;
  static constexpr int kPipelines = kListed ? kConsumers : 1;
  static constexpr int kPipelineConsumers = kConsumers / kPipelines;
  static constexpr int kItemRows = kPipelineConsumers * kMmaRows;

  // The columns of Q that a worker has registers for. Any more stay in shared memory.
  static constexpr int kHeldCols = kListed && kDqk > 2 * kAtomCols ? kAtomCols
                                                                   : min(kDqk, 2 * kAtomCols);
  using Rest =
      Part<max((kDqk - kHeldCols) / kAtomCols, 1), kDqk == kHeldCols ? kBandRows : kItemRows>;

  // As many slots as fit, with any odd one going to the keys if it can.
  static constexpr int kRoom =
      (kMaxSmemBytes / kPipelines - kAtomBytes - sizeof(Rest)) / (kTileRows * kValueBytes);
  static constexpr int kPairs = min(kRoom / (kDqk + kDv), 4);
  static constexpr int kSpare = kRoom - kPairs * (kDqk + kDv);
  static constexpr int kKeySlots = kPairs + (kSpare >= kDqk ? 1 : 0);
  static constexpr int kValueSlots = kPairs + (kSpare < kDqk && kSpare >= kDv ? 1 : 0);
  // Every key slot can hold a job's queries while one job is attended and one is written out.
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
  static_assert(kPipelines * sizeof(Pipeline) <= kMaxSmemBytes, "the rings must fit one SM");
};

}  // namespace mla::gpu::hopper::prefill
