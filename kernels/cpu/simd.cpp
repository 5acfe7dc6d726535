// The float products and the softmax of the CPU kernel. The file is compiled once for each
// instruction set, and MLA_SIMD names the table that it defines.
#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "kernels/common/numeric/numbers.hpp"
#include "kernels/cpu/vectors.hpp"

namespace mla::cpu {
namespace {

// 2^x for x <= 0, to 2e-7. Below -100 it gives 0, which keeps slow subnormals out of the products.
Floats exp2(Floats x) {
  constexpr float kRounder = 12582912.0F + 127.0F;  // leaves a biased exponent in the low bits
  const Floats shifted = x + kRounder;
  const Floats f = (x - (shifted - kRounder)) * kLn2;
  const Floats series =
      1.0F +
      f * (1.0F +
           f * (1.0F / 2 + f * (1.0F / 6 + f * (1.0F / 24 + f * (1.0F / 120 + f * (1.0F / 720))))));
  const Ints exponent = (reinterpret_cast<Ints>(shifted) & 0xff) << 23;
  return x < -100.0F ? Floats{} : series * reinterpret_cast<Floats>(exponent);
}

template <class T>
void to_floats(const uint16_t* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = T::decode(from[i]);
}

void dequantize(Minifloat format, const uint8_t* __restrict from, float scale, float* to,
                int count) {
  if (format.bits == 8) {
    for (int i = 0; i < count; ++i) to[i] = format.decode(from[i]) * scale;
    return;
  }
  for (int i = 0; i < count / 2; ++i) {
    to[2 * i] = format.decode(from[i] & 0xfU) * scale;
    to[2 * i + 1] = format.decode(from[i] >> 4) * scale;
  }
}

// The lists that one loaded value is multiplied with. With vectors narrower than 512 bits, one list
// already fills the registers.
constexpr int kLists = kVectors == 1 ? 4 : 1;

constexpr auto kAddTerm = [](Floats sum, float value, Floats factors) {
  return sum + value * factors;
};

using Scores = Lists<Column, FloatTile::kKeys>;
static_assert(kLists <= kMaxParts, "each list has room for its scores");

#ifdef __AVX512F__
// Four adjacent values of a key, broadcast together. With one value at a time, a single query tile
// would need a load for every FMA.
struct KeyWord {
  float values[kLists];
};

constexpr auto kAddKeyWord = [](Floats sum, const KeyWord& word, Floats factors) -> Floats {
  // The form without a mask draws a false warning from GCC 12.
  return sum + _mm512_maskz_broadcast_f32x4(UINT16_MAX, _mm_load_ps(word.values)) * factors;
};

Floats add_neighbours(Floats low, Floats high) {
  const auto pick = [&](Ints places) -> Floats {
    return _mm512_permutex2var_ps(low, reinterpret_cast<__m512i>(places), high);
  };
  const Ints even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return pick(even) + pick(even + 1);
}

// Sums the four lanes of each query row, and leaves the scores in the first list.
void fold(Scores scores, int keys) {
  for (int key = 0; key < keys; ++key) {
    const auto of = [&](int list) -> Floats& { return part(scores[list][key], 0); };
    of(0) = add_neighbours(add_neighbours(of(0), of(1)), add_neighbours(of(2), of(3)));
  }
}
#else
using KeyWord = float;
constexpr auto kAddKeyWord = kAddTerm;
void fold(Scores /*scores*/, int /*keys*/) {}
#endif

void score(QueryTile* q_tiles, int count, const FloatTile& tile, Extent extent, Prefetcher& ahead) {
  const Matrix<KeyWord, FloatTile::kStride / kLists, 1> keys{
      reinterpret_cast<const KeyWord*>(tile.rows), extent.keys, extent.depth / kLists};
  for (int i = 0; i < count; ++i) {
    const Scores scores{q_tiles[i].scores};
    multiply<false, kLists>(keys, Queries<KeyWord>{q_tiles[i].q}, scores, kLists, ahead,
                            kAddKeyWord);
    fold(scores, extent.keys);
  }
}

// O += P V. A few columns of V stay in L1 for all the query tiles.
void accumulate(QueryTile* q_tiles, int count, const FloatTile& tile, Extent extent,
                Prefetcher& ahead) {
  using Values = Lists<const Column, 1, FloatTile::kStride / kQueryTileRows>;
  using Weights = Matrix<float, 1, kQueryTileRows>;
  const auto* values = reinterpret_cast<const Column*>(tile.rows[0] + extent.value_col);
  const int lists = extent.value_cols / kQueryTileRows;
  for (int i = 0; i < count; ++i) rescale_output(q_tiles[i], extent);
  for (int list = 0; list < lists; list += kLists) {
    for (int i = 0; i < count; ++i) {
      const Weights weights{reinterpret_cast<const float*>(q_tiles[i].scores), kQueryTileRows,
                            extent.keys};
      multiply<true, kLists>(weights, Values{values + list}, Output{Output{q_tiles[i].out}[list]},
                             min(kLists, lists - list), ahead, kAddTerm);
    }
  }
}

void read_row(const QueryTile& q_tile, int row, float factor, Extent extent, float* to) {
  for (int col = 0; col < extent.value_cols; col += kQueryTileRows) {
    for (int i = 0; i < kQueryTileRows; ++i) to[col + i] = q_tile.out[col + row].rows[i] * factor;
  }
}

void softmax(QueryTile& q_tile, float scale, Extent extent) {
  for (int v = 0; v < kVectors; ++v) {
    Floats top = part(q_tile.max, v);
    for (int key = 0; key < extent.keys; ++key) {
      const Floats logit = part(q_tile.scores[key], v) *= scale;
      top = logit > top ? logit : top;
    }
    const Floats origin = top == -kInfinity ? Floats{} : top;
    const Floats factor = exp2(part(q_tile.max, v) - origin);
    Floats total{};
    for (int key = 0; key < extent.keys; ++key) {
      total += part(q_tile.scores[key], v) = exp2(part(q_tile.scores[key], v) - origin);
    }
    part(q_tile.max, v) = top;
    part(q_tile.factors, v) = factor;
    for (int lane = 0; lane < kLanes; ++lane) {
      double& sum = q_tile.sum[v * kLanes + lane];
      sum = sum * factor[lane] + total[lane];
    }
  }
}

}  // namespace

constinit const Simd MLA_SIMD{
    to_floats<Bf16>,
    to_floats<Fp16>,
    dequantize,
    softmax,
    {kMaxQueryTiles, 1, write_query<KeyWord>, nullptr, score, accumulate, read_row}};

}  // namespace mla::cpu
