// A 16-bit tile of keys in smem, and how waves read it as matrix operands.
#pragma once

#include "kernels/common/numeric/formats.hpp"
#include "kernels/gpu/mma.hpp"

namespace mla::gpu {

// A tile has as many keys as one P V instruction is deep.
inline constexpr int kTileRows = kMmaDepth;
inline constexpr int kScoreSums = kTileRows / kMmaSize;
inline constexpr int kLaneKeys = kScoreSums * kLaneCols;

// Returns the key within the tile of a lane's score `index`, which counts through both
// accumulators.
MLA_DEVICE int key_of(int index) {
  return index / kLaneCols * kMmaSize + Mma::col(index % kLaneCols);
}

// An output tile is this many accumulators wide.
inline constexpr int kOutTileSums = 4;
inline constexpr int kOutTileCols = kOutTileSums * kMmaSize;

#if MLA_GPU_CUDA
// The V operands of one output tile. Column c of operand t is the output tile's column 16t + c.
struct ValueTile {
  Operand operands[kOutTileSums];

  MLA_DEVICE Operand operand(int t) const { return operands[t]; }

  // Reads the operands from smem. Given the first of 16 keys and the first of two chunks of the
  // output tile's columns, `locate` returns for lane l the address of key l % 16 and chunk l / 16.
  template <class Locate>
  MLA_DEVICE static ValueTile read(Locate locate) {
    ValueTile values;
    // Load half of the keys at a time, as mma.sync consumes them, so that fewer wait in registers.
    MLA_UNROLL
    for (int i = 0; i < 2 * kOutTileSums; ++i) {
      const int t = i % kOutTileSums;
      const int half = i / kOutTileSums;
      const Chunk words = ldmatrix<true>(smem_address(locate(half * kMmaSize, 2 * t)));
      MLA_UNROLL
      for (int word = 0; word < 4; ++word)
        values.operands[t].lines[word / 2][0].at[2 * half + word % 2] = words.at[word];
    }
    return values;
  }
};
#else
// The V operands of one output tile. A lane reads four adjacent values of each of its keys and
// transposes them, so column c of operand t is the output tile's column 4c + t.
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
  // The padding avoids bank conflicts, both with 32 banks and with gfx950's 64, given the order in
  // which AMD GPUs serve lanes. Unlike an XOR swizzle, it leaves every address a constant offset
  // from one register.
  Chunk at[kTileRows][kChunks + (MLA_GPU_CUDA ? 1 : 2)];

  // Reads 16 rows as an operand, at step `first_step + step` of the depth.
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
#if MLA_GPU_CUDA
    return ValueTile::read([&](int first_row, int first_chunk) {
      return &at[first_row + lane_index() % kMmaSize]
                [col / kChunkValues + first_chunk + lane_index() / kMmaSize];
    });
#else
    ValueTile values;
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; ++key) {
      values.of_keys[key] = load_smem(reinterpret_cast<const ValueTile::Four*>(
          at[key_of(key)])[col / kOutTileSums + Mma::line(0)]);
    }
    return values;
#endif
  }
};

}  // namespace mla::gpu
