// Products of bf16 values without conversion, by Arm's BFDOT.
#include <arm_neon.h>

#include "kernels/cpu/pairs.hpp"

namespace mla::cpu {
namespace {

constexpr auto kAddPair = [](Floats sum, uint32_t pair, Floats factors) -> Floats {
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(vdupq_n_u32(pair)),
                     vreinterpretq_bf16_f32(factors));
};

// Interleaves the V rows of each two keys.
void pair_values(Bf16Tile& tile, Extent extent) {
  constexpr int kCols = 2 * kLanes;
  for (int key = 0; key < extent.keys; key += 2) {
    const uint16_t* row = value_of(key, tile, extent);
    for (int col = 0; col < extent.value_cols; col += kCols) {
      float* words = &tile.values[col / kQueryTileRows][key / 2].rows[col % kQueryTileRows];
      store(words, vzipq_u16(vld1q_u16(row + col), vld1q_u16(row + kMaxDqk + col)));
    }
  }
}

void accumulate(QueryTile* q_tiles, int count, const Bf16Tile& tile, Extent extent,
                Prefetcher& ahead) {
  for (QueryTile* q_tile = q_tiles; q_tile < q_tiles + count; ++q_tile) {
    rescale_output(*q_tile, extent);
    for (int key = 0; key < extent.keys; key += 2) {
      for (int v = 0; v < kVectors; ++v)
        part(q_tile->scores[key / 2], v) = reinterpret_cast<Floats>(weight_pairs(*q_tile, key, v));
    }
    const Matrix<uint32_t, 1, kQueryTileRows> weights{
        reinterpret_cast<const uint32_t*>(q_tile->scores), kQueryTileRows, extent.keys / 2};
    multiply<true, kListsAtOnce>(weights, ValuePairs{tile.values[0]}, Output{q_tile->out},
                                 extent.value_cols / kQueryTileRows, ahead, kAddPair);
  }
}

}  // namespace

constinit const Products<Bf16Tile> kNeonBf16Products{
    kMaxQueryTiles, 2, 2, write_query<uint32_t>, pair_values, score_pairs<kAddPair>, accumulate,
    read_output_row};

}  // namespace mla::cpu
