// The key tiles of the portable kernel, as they lie in smem.
#pragma once

#include "kernels/gpu/smem_tile.hpp"

namespace mla::gpu::hip {

// No float scale covers fewer columns.
inline constexpr int kResidueCols = 1 << packing_of(Format::kFp8Of656).scheme.group_log2;
inline constexpr int kResidueSteps = kResidueCols / kMmaDepth;

// What a tile's values lack of their scales, by group of columns and key; see FactoredScale.
struct Residues {
  alignas(16) float at[ceil_div(kMaxDqk, kResidueCols)][kTileRows];

  // Whether any value has one that is not 1. For a whole wave.
  MLA_DEVICE bool any() const {
    bool found = false;
    MLA_UNROLL
    for (int first = 0; first < kMaxDv / kResidueCols; first += kWaveLanes / kTileRows)
      found |= at[first + lane_index() / kTileRows][lane_index() % kTileRows] != 1.0F;
    return any_lane(found);
  }
};

template <int kCols>
struct Tile {
  TileRows<kCols / kChunkValues> rows;  // absent ones are 0

  MLA_DEVICE const auto& keys() const { return rows; }
};

struct ScaledTile : Tile<kMaxDqk> {
  Residues residues;
};

}  // namespace mla::gpu::hip
