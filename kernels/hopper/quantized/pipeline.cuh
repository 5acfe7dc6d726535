// The pipeline that joins the kernel's warpgroups, and everything else in smem.
//
// A tile holds 64 keys as the cache stores them. Each goes
//   producer --full--> QK consumer --p_full--> both PV consumers --empty--> producer
// where an arrow is a barrier. The label is published with `full`, and the probabilities, factors
// and scales with `p_full`. The producer publishes each split with `split_full`, and sends at least
// one tile of it. The QK consumer publishes the split's normalizers with `normalizers_full`. Q and
// the softmax tables belong to the QK consumer alone. `queries_issued` protects no data: it holds
// the first keys back until the loads of the first Q are issued, since Q takes longer to prepare.
#pragma once

#include "kernels/hopper/fused_combine.cuh"
#include "kernels/hopper/quantized/dequantize.cuh"

namespace mla::gpu::hopper::quantized {

// The rows of the blocks that take unions of lists. A tile of 64 rows costs too much more.
inline constexpr int kUnionRows = 32;

struct NoScales {};

template <class Formats, int kRows>
struct SharedStorage {
  using Softmax = SwapAbSoftmax<typename Formats::First::Weight, kRows,
                                Formats::First::kHasFloatScales, Formats::kHasFp8Scores>;

  static constexpr int kPitch = Formats::First::kPitch;
  // There are four stages where they fit. Block formats have three: they mostly serve sparse calls,
  // which are faster so. Narrow tiles have six, to keep as many bytes in flight.
  static constexpr int kStages =
      Formats::kAtoms < kMaxAtoms                                                  ? 6
      : Formats::First::kIsBlock || (kRows == kMmaRows && !Formats::kHasFp8Scores) ? 3
                                                                                   : 4;
  // Each stage can hold a different split, while one more is in its epilogue.
  static constexpr int kOpenSplits = kStages + 1;

  struct OpenSplit {
    alignas(8) float normalizers[kRows];
    float lse2[kRows];
    Destination split;  // has no rows once the block has no more work
    bool has_new_queries;
  };

  struct Stage {
    TileLabel label;
    alignas(8) float factors[kRows];  // the PV consumers rescale O by these before adding the tile
    Format format;
    bool has_factors;
    [[no_unique_address]] std::conditional_t<Formats::First::kHasFloatScales, ValueScales, NoScales>
        scales;
    Barrier full;
    Barrier p_full;
    Barrier empty;
  };

  Part<Formats::kHasFp8Scores ? kFp8Atoms : kMaxAtoms, kRows> q;
  Part<1, kRows> probabilities[kStages];
  alignas(128) char tiles[kStages][kTileKeys * kPitch];
  Stage stages[kStages];
  OpenSplit splits[kOpenSplits];
  Barrier split_full[kOpenSplits];
  Barrier normalizers_full[kOpenSplits];
  Barrier queries_issued;
  FusedCombine fused_combine;
  PlanCheck plan_check;
  RowMasks row_masks;

  // See QueryStore::convert. With 16 rows, two warps each find a row's exponent in half of it.
  static constexpr int kConvertedRows = Formats::kHasFp8Scores ? 1 : kRows;
  uint8_t q_exponents[kRows == kWarpRows ? 2 : 1][kConvertedRows];
  alignas(8) float row_factors[kConvertedRows];
  Softmax::Tables softmax;

  MLA_DEVICE void init_barriers() {
    MLA_UNROLL
    for (Stage& stage : stages) {
      stage.full.init(kGroupThreads);
      stage.p_full.init(kGroupThreads);
      stage.empty.init(Formats::kPvSides * kGroupThreads);
    }
    MLA_UNROLL
    for (Barrier& barrier : split_full) barrier.init(1);
    MLA_UNROLL
    for (Barrier& barrier : normalizers_full) barrier.init(kGroupThreads);
    queries_issued.init(kGroupThreads);
    plan_check.init();
  }

  // Zeroes the tiles, since no copy of a single row writes its padding. The whole block must call
  // it.
  MLA_DEVICE void clear_tiles() {
    MLA_NO_UNROLL
    for (unsigned i = threadIdx.x; i < sizeof tiles / kChunkBytes; i += kThreads)
      reinterpret_cast<Chunk*>(tiles)[i] = {};
    fence_async_proxy();
  }

  // Returns each row's mask bits, which are valid if the label has kMasked. The probabilities later
  // overwrite them.
  MLA_DEVICE uint64_t* seen(int stage) {
    return reinterpret_cast<uint64_t*>(probabilities[stage].bytes);
  }
};

}  // namespace mla::gpu::hopper::quantized
