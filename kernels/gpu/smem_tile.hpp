// A tile of keys in shared memory, and how waves read it as operands.
#pragma once

#include "kernels/common/numeric/formats.hpp"
#include "kernels/gpu/mma.hpp"

namespace mla::gpu {

// A tile is one operand deep in P V.
inline constexpr int kTileRows = kMmaDepth;
inline constexpr int kScoreSums = kTileRows / kMmaSize;
inline constexpr int kLaneKeys = kScoreSums * kLaneCols;

// The key of a lane's score `index`, counting through both sums.
MLA_DEVICE int key_of(int index) {
  return index / kLaneCols * kMmaSize + Mma::col(index % kLaneCols);
}

// Of the output.
inline constexpr int kOutTileSums = 4;
inline constexpr int kOutTileCols = kOutTileSums * kMmaSize;

#if MLA_GPU_CUDA
// Column c of operand t is the panel's column 16t + c.
struct ValueTile {
  Operand operands[kOutTileSums];

  MLA_DEVICE Operand operand(int t) const { return operands[t]; }
};
#else
// A lane reads four adjacent values of each of its keys, and transposes them. So column c of
// operand t is the panel's column 4c + t.
struct ValueTile {
  using Four = Vector<uint32_t, 2>;
  Four of_keys[kLaneKeys];

  MLA_DEVICE Operand operand(int t) const {
    Operand operand;
    MLA_UNROLL
    for (int word = 0; word < kLaneKeys / 2; ++word) {
      operand.lines[0][word / 4].at[word % 4] =
          zip_halves(of_keys[2 * word].at[t / 2], of_keys[2 * word + 1].at[t / 2], t % 2 != 0);
    }
    return operand;
  }
};
#endif

template <int kChunks>
struct TileRows {
  // The padding shifts each row by as many banks as keep the lanes of a read apart: with 32 banks
  // or gfx950's 64, and in the order in which AMD GPUs serve lanes. Unlike an XOR swizzle, it
  // leaves every address a constant away from one register.
  Chunk at[kTileRows][kChunks + (MLA_GPU_CUDA ? 1 : 2)];

  // One step of the depth of 16 rows.
  MLA_DEVICE Operand read_keys(int first_row, int first_step, int step) const {
    Operand operand;
    MLA_UNROLL
    for (int i = 0; i < kLaneLines * kLaneChunks; ++i) {
      operand.lines[i / kLaneChunks][i % kLaneChunks] =
          load_smem(at[first_row + Mma::line(i / kLaneChunks)]
                      [first_step * kStepChunks + Mma::chunk(step, i % kLaneChunks)]);
    }
    return operand;
  }

  MLA_DEVICE ValueTile read_values(int col) const {
    ValueTile values;
#if MLA_GPU_CUDA
    // Half of the keys at a time, as mma.sync takes them, so that fewer wait in registers.
    MLA_UNROLL
    for (int i = 0; i < 2 * kOutTileSums; ++i) {
      const int t = i % kOutTileSums;
      const int half = i / kOutTileSums;
      const Chunk words =
          Mma::load_transposed(at[half * kMmaSize + lane_index() % kMmaSize]
                                 [col / kChunkValues + 2 * t + lane_index() / kMmaSize]);
      MLA_UNROLL
      for (int word = 0; word < 4; ++word)
        values.operands[t].lines[word / 2][0].at[2 * half + word % 2] = words.at[word];
    }
#else
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; ++key) {
      values.of_keys[key] = load_smem(reinterpret_cast<const ValueTile::Four*>(
          at[key_of(key)])[col / kOutTileSums + Mma::line(0)]);
    }
#endif
    return values;
  }
};

}  // namespace mla::gpu
