// A 16-bit tile in smem that cp.async fills, with the interface of TileRows.
//
// A copy into a padded row, which starts in the middle of a 32-byte sector, reads that sector's
// source twice. So this tile has no padding, and avoids bank conflicts by an XOR swizzle instead.
#pragma once

#include "kernels/hip/tuned/addresses.hpp"

namespace mla::gpu::hip {

template <int kSlices>
struct alignas(kRowThreads* kChunkBytes) SwizzledRows {
  Chunk at[kTileRows][kSlices][kRowThreads];

  // Returns chunk `index` of a slice of a row.
  MLA_DEVICE Chunk& chunk(int row, int slice, int index) {
    return at[row][slice][index ^ row % kRowThreads];
  }

  // `first_step` must be even.
  MLA_DEVICE Operand read_keys(int first_row, int first_step, int step) const {
    const int row = Mma::line(0);
    Operand operand;
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      operand.lines[line][0] = at[first_row + row + line * kRowThreads]
                                 [(first_step >> 1) + (step >> 1)][Mma::chunk(step & 1, 0) ^ row];
    }
    return operand;
  }

  // `col` must be a multiple of kSliceCols.
  MLA_DEVICE ValueTile read_values(int col) const {
    static_assert(kOutTileCols == kSliceCols, "an output tile is one slice");
    const int row = lane_index() % kMmaSize;
    return ValueTile::read([&](int first_row, int first_chunk) {
      return &at[first_row + row][static_cast<unsigned>(col) / kSliceCols]
                [first_chunk ^ lane_index() / kMmaSize ^ row % kRowThreads];
    });
  }
};

}  // namespace mla::gpu::hip
