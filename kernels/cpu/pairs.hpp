// What the products of bf16 values share. Their instructions sum over adjacent pairs: pairs of
// columns in Q K^T, and pairs of keys in P V. Weights are rounded to bf16, as on GPUs.
#pragma once

#include "kernels/cpu/vectors.hpp"

namespace mla::cpu {

using ValuePairs = Lists<const Column, std::extent_v<decltype(Bf16Tile::values), 1>>;
using KeyPairs = Matrix<uint32_t, kMaxDqk / 2, 1>;

// The kProductStep keys from `key`.
MLA_INLINE KeyPairs keys_from(int key, const Bf16Tile& tile, Extent extent) {
  return {reinterpret_cast<const uint32_t*>(tile.steps[key / kProductStep]), kProductStep,
          extent.depth / 2};
}

// The start of a key's value. The next key's is kMaxDqk values on, if `key` is even.
MLA_INLINE const uint16_t* value_of(int key, const Bf16Tile& tile, Extent extent) {
  return tile.steps[key / kProductStep] + ptrdiff_t{key % kProductStep} * kMaxDqk +
         extent.value_col;
}

// Rounds the weights of keys `key` and `key + 1` to a word for each row of one vector. It rounds
// halves up, which for weights is as good as rounding to even. A NaN has already reached the row's
// sum.
MLA_INLINE Words weight_pairs(const QueryTile& q_tile, int key, int vector) {
  const Words low = reinterpret_cast<Words>(part(q_tile.scores[key], vector)) + 0x8000U;
  const Words high = reinterpret_cast<Words>(part(q_tile.scores[key + 1], vector)) + 0x8000U;
  return low >> 16 | (high & 0xffff0000U);
}

// Products::score for a vector instruction, which kAddPair applies as the `step` of a Product.
template <const auto& kAddPair>
static void score_pairs(QueryTile* q_tiles, int count, const Bf16Tile& tile, Extent extent,
                        Prefetcher& ahead) {
  for (int key = 0; key < extent.keys; key += kProductStep) {
    multiply<false, kListsAtOnce>(keys_from(key, tile, extent), in_q_tiles(q_tiles->q),
                                  in_q_tiles(q_tiles->scores + key), count, ahead, kAddPair);
  }
}

}  // namespace mla::cpu
