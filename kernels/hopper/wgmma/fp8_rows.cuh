// Filling a bf16 tile from 512-wide e4m3 keys with e8m0 scales, which bf16 holds exactly. That lets
// one launch read such a cache beside a bf16 one.
//
// A lane copies eight codes into each chunk of the tile that it owns, and later dequantizes them in
// place. So no lane waits for another, and the codes need no smem of their own.
#pragma once

#include "kernels/gpu/dequantize.hpp"
#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper {

// A warp's 16 rows of a tile.
class Fp8Rows {
 public:
  // Lanes r and r + 16 give the key of row r, which is absent if its bit in `present` is clear.
  MLA_DEVICE Fp8Rows(const QuantizedTensor& keys, RowIndex at, uint32_t present, int warp)
      : keys_(keys), mine_(keys.latent.row(at)), present_(present), warp_(warp) {
    // A half of a key has one word of scales, or two. Each of its lanes then takes one.
    const auto* words = reinterpret_cast<const uint32_t*>(keys.scales.row(at));
    const int half_words = kHalfCols / 4 >> keys.scheme.group_log2;
    const int own = unhoisted_lane_index() / kWarpRows & (half_words - 1);
    MLA_UNROLL
    for (int side = 0; side < kSides; ++side)
      scales_[side] = at.outer >= 0 ? load_global(words + side * half_words + own) : 0;
  }

  // Starts copying one side's codes, as a group of copies.
  MLA_DEVICE void fetch(HalfPart& half, int side) const {
    for_each_row([&](int row, int chunk, uint32_t offset) {
      const char* codes = pointer_of_lane(mine_, row) + side * kHalfCols;
      const bool is_present = (present_ >> row & 1U) != 0;
      MLA_UNROLL
      for (int atom = 0; atom < kHalfAtoms; ++atom) {
        const uint32_t place = smem_address(&half) + offset + atom * kAtomBytes;
        if (is_rope(side, atom)) {
          cp_async_chunk(place, codes + atom * kAtomCols + chunk * kChunkBytes, is_present);
        } else {
          cp_async_half_chunk(place, codes + atom * kAtomCols + chunk * kChunkValues, is_present);
        }
      }
    });
    cp_async_commit();
  }

  // That side's copies must have landed.
  MLA_DEVICE void dequantize(HalfPart& half, int side) const {
    const uint32_t own = side == kLeft ? scales_[kLeft] : scales_[kRight];
    for_each_row([&](int row, int chunk, uint32_t offset) {
      const uint32_t words[2] = {__shfl_sync(kAllLanes, own, row),
                                 __shfl_sync(kAllLanes, own, row + kWarpRows)};
      Vector<uint32_t, 2> codes[kHalfAtoms];
      MLA_UNROLL
      for (int atom = 0; atom < kHalfAtoms; ++atom)
        codes[atom] =
            reinterpret_cast<const Vector<uint32_t, 2>&>(half.bytes[offset + atom * kAtomBytes]);
      MLA_UNROLL
      for (int atom = 0; atom < kHalfAtoms; ++atom) {
        const int group = (atom * kAtomCols + chunk * kChunkValues) >> keys_.scheme.group_log2;
        const Chunk values = dequantize_e4m3_by_exponent<Bf16, true>(
            codes[atom], permute_bytes(words[0], words[1], group) << 23);
        if (!is_rope(side, atom))
          reinterpret_cast<Chunk&>(half.bytes[offset + atom * kAtomBytes]) = values;
      }
    });
  }

 private:
  // Whether an atom holds bf16 RoPE values. Only a key's last one can.
  MLA_DEVICE bool is_rope(int side, int atom) const {
    return side == kRight && atom == kHalfAtoms - 1 && keys_.scheme.rope == Code::kBf16;
  }

  // Calls `visit` with each of this lane's rows, its chunk, and that chunk's offset in a half.
  MLA_DEVICE void for_each_row(auto visit) const {
    const int lane = unhoisted_lane_index();
    MLA_NO_UNROLL
    for (int first = 0; first < kWarpRows; first += kWarpLanes / kRowLanes) {
      const int row = first + lane / kRowLanes;
      visit(row, lane % kRowLanes,
            HalfPart::chunk_offset(warp_ * kWarpRows + row, lane % kRowLanes));
    }
  }

  const QuantizedTensor& keys_;
  const char* mine_;
  uint32_t present_;
  int warp_;
  uint32_t scales_[kSides];
};

}  // namespace mla::gpu::hopper
