// The key tiles of the portable kernel, as they lie in smem.
#pragma once

#include "kernels/gpu/smem_tile.hpp"

namespace mla::gpu::hip {

// The smallest group of columns that a float scale covers.
inline constexpr int kResidueCols = 1 << packing_of(Format::kFp8Of656).scheme.group_log2;
inline constexpr int kResidueSteps = kResidueCols / kMmaDepth;

// The factors that a tile's values still lack of their float scales, by group of columns and by
// key: see FactoredScale.
struct Residues {
  alignas(16) float at[ceil_div(kMaxDqk, kResidueCols)][kTileRows];

  // Whether any residue of a V column is not 1. Every lane of the wave must call it.
  MLA_DEVICE bool any() const {
#if MLA_CDNA
    constexpr uint64_t kOnes = 0x3f8000003f800000;
    return any_lane(
        bit_cast<uint64_t>(reinterpret_cast<const Vector<float, 2>*>(at)[lane_index()]) != kOnes);
#elif MLA_GPU_CUDA
    const Chunk own = reinterpret_cast<const Chunk*>(at)[unhoisted_lane_index()];
    uint32_t differences = 0;
    MLA_UNROLL
    for (const uint32_t bits : own.at) differences |= bits ^ bit_cast<uint32_t>(1.0F);
    return any_lane(differences != 0);
#else
    bool found = false;
    MLA_UNROLL
    for (int first = 0; first < kMaxDv / kResidueCols; first += kWaveLanes / kTileRows)
      found |= at[first + lane_index() / kTileRows][lane_index() % kTileRows] != 1.0F;
    return any_lane(found);
#endif
  }
};

template <int kCols>
struct Tile {
  TileRows<kCols / kChunkValues> rows;  // the rows of absent keys are zeros
};

struct ScaledTile : Tile<kMaxDqk> {
  Residues residues;
};

}  // namespace mla::gpu::hip
