// The smem layout of 64 queries or keys, as wgmma and TMA take it.
//
// A tile has three parts: the left and right halves of the 512 latent columns, and the RoPE
// columns. Each part is a stack of bands. A band is 8 rows, divided into atoms of 64 columns with
// the 128-byte swizzle. So one TMA box fills consecutive bands from consecutive tokens of a page.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::gpu::hopper {

inline constexpr int kBandRows = 8;

// The rows of a tile that each warp of a warpgroup owns.
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpBands = kWarpRows / kBandRows;

inline constexpr int kAtomCols = 64;
inline constexpr int kAtomRowBytes = kAtomCols * kValueBytes;
inline constexpr int kAtomBytes = kBandRows * kAtomRowBytes;

enum Side : int { kLeft, kRight };
inline constexpr int kSides = 2;
inline constexpr int kHalfCols = kMaxDv / kSides;
inline constexpr int kHalfAtoms = kHalfCols / kAtomCols;

// One part of a tile, `kAtoms` wide.
template <int kAtomCount, int kRows = kTileKeys>
struct alignas(kAtomBytes) Part {
  static constexpr int kAtoms = kAtomCount;
  static constexpr int kBandBytes = kAtoms * kAtomBytes;

  // Returns the swizzled byte offset of a row's chunk in the first atom of its band.
  MLA_INLINE static constexpr uint32_t chunk_offset(int row, int chunk) {
    return row / kBandRows * kBandBytes + row % kBandRows * kAtomRowBytes +
           (chunk ^ (row % kBandRows)) * kChunkBytes;
  }

  char bytes[kRows / kBandRows * kBandBytes];
};

using HalfPart = Part<kHalfAtoms>;
using RopePart = Part<1>;
static_assert(kMaxDqk == kMaxDv + kAtomCols, "the RoPE columns are one atom wide");

}  // namespace mla::gpu::hopper
