// The conversions, the float products and the softmax of the CPU kernel. The file is compiled once
// for each instruction set, and MLA_SIMD names the table that it defines.
#include "kernels/common/attention/softmax.hpp"
#include "kernels/common/numeric/q8.hpp"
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
void to_floats(const char* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = T::decode(reinterpret_cast<const uint16_t*>(from)[i]);
}

// The AVX-512 conversions are in their masked forms, since the others draw a false warning from
// GCC 12.
void fp16_to_floats(const char* from, float* to, int count) {
  int done = 0;
#if defined(__AVX512F__)
  for (; done + kLanes <= count; done += kLanes)
    store(to + done, _mm512_maskz_cvtph_ps(UINT16_MAX, load<__m256i>(from + done * kValueBytes)));
#elif defined(__AVX2__)
  for (; done + kLanes <= count; done += kLanes)
    store(to + done, _mm256_cvtph_ps(load<__m128i>(from + done * kValueBytes)));
#elif defined(__aarch64__)
  for (; done < count; ++done) to[done] = reinterpret_cast<const __fp16*>(from)[done];
#endif
  to_floats<Fp16>(from + done * kValueBytes, to + done, count - done);
}

Floats widened(const int8_t* codes) {
#if defined(__AVX512F__)
  const auto ints =
      reinterpret_cast<Ints>(_mm512_maskz_cvtepi8_epi32(UINT16_MAX, load<__m128i>(codes)));
#elif defined(__AVX2__)
  const auto ints =
      reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(codes))));
#else
  const Ints ints{codes[0], codes[1], codes[2], codes[3]};
#endif
  return __builtin_convertvector(ints, Floats);
}

void q8_to_floats(const char* from, float* to, int count) {
  const auto* block = reinterpret_cast<const Q8Block*>(from);
  for (int col = 0; col < count; col += Q8Block::kValues, ++block) {
#ifdef __AVX2__
    const float scale = _cvtsh_ss(block->scale);
#else
    const float scale = Fp16::decode(block->scale);
#endif
    for (int i = 0; i < Q8Block::kValues; i += kLanes)
      store(to + col + i, widened(block->codes + i) * scale);
  }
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

bool has_special(const void* columns, int count, uint32_t exponents) {
  // Adding 1 to an exponent that is all ones carries into the bit above it.
  const uint32_t ones = exponents & ~(exponents << 1);
  Words carries{};
  for (int i = 0; i < count * kVectors; ++i)
    carries |= (load<Words>(static_cast<const Words*>(columns) + i) & exponents) + ones;
  return lane_bits((carries & (exponents + ones)) != 0) != 0;
}

BiasSummary summarize_bias(const float (&bias)[kTileKeys]) {
  BiasSummary summary{};
  for (int key = 0; key < kTileKeys; key += kLanes) {
    const auto values = load<Floats>(bias + key);
    const uint32_t visible = lane_bits(values != -kInfinity);
    summary.visible |= uint64_t{visible} << key;
    summary.adds |= (visible & lane_bits(values != 0)) != 0;
  }
  return summary;
}

constexpr int kLists = kListsAtOnce;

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

void to_logits(QueryTile& q_tile, float cap2, Extent extent) {
  for (int i = 0; i < extent.keys * kVectors; ++i) {
    Floats& score = part(q_tile.scores[i / kVectors], i % kVectors);
    score *= extent.scale_log2;
    if (cap2 > 0) score = soft_capped(score, cap2, [](Floats x) { return exp2(x); });
  }
}

void hide(Column* scores, int keys, const uint64_t* seen) {
  constexpr int kWordKeys = 32;
  static_assert(kProductStep % kWordKeys == 0, "the keys are whole words");
  for (int first = 0; first < keys; first += kWordKeys) {
    for (int v = 0; v < kVectors; ++v) {
      Words bits{};
      for (int lane = 0; lane < kLanes; ++lane)
        bits[lane] = static_cast<uint32_t>(seen[v * kLanes + lane] >> first);
      for (int key = first; key < first + kWordKeys; ++key, bits >>= 1) {
        Floats& score = part(scores[key], v);
        score = (bits & 1) != 0 ? score : Floats{} - kInfinity;
      }
    }
  }
}

void softmax(QueryTile& q_tile, float scale, Extent extent) {
  for (int v = 0; v < kVectors; ++v) {
    Floats top = part(q_tile.max, v);
    for (int key = 0; key < extent.keys; ++key)
      top = larger(top, part(q_tile.scores[key], v) *= scale);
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

// Computes the columns from `col` on, kWidth vectors at a time and the remainder in fewer.
template <int kWidth>
void matmul_columns(const Matmul& m, int col) {
  constexpr int kRows = Matmul::kRowStep;
  for (; col + kWidth * kLanes <= m.cols; col += kWidth * kLanes) {
    for (int row = 0; row < m.rows; row += kRows) {
      Floats sums[kRows * kWidth] = {};
      const float* a = m.a + row * m.a_row_stride;
      const float* b = m.b + col;
      for (int k = 0; k < m.depth; ++k, a += m.a_depth_stride, b += m.b_stride) {
#pragma GCC unroll 16
        for (int i = 0; i < kRows * kWidth; ++i)
          sums[i] += a[i / kWidth * m.a_row_stride] * load<Floats>(b + i % kWidth * kLanes);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kWidth; ++i) {
        float* c = m.c + (row + i / kWidth) * m.c_stride + col + i % kWidth * kLanes;
        store(c, m.adds ? load<Floats>(c) + sums[i] : sums[i]);
      }
    }
  }
  if constexpr (kWidth > 1) matmul_columns<kWidth / 2>(m, col);
}

void matmul(const Matmul& m) { matmul_columns<kLanes == 16 ? 4 : 2>(m, 0); }

void exponentiate(float* values, int count) {
  for (int i = 0; i < count; i += kLanes) store(values + i, exp2(load<Floats>(values + i)));
}

}  // namespace

constinit const Simd MLA_SIMD{
    to_floats<Bf16>,
    fp16_to_floats,
    q8_to_floats,
    dequantize,
    has_special,
    summarize_bias,
    to_logits,
    hide,
    softmax,
    matmul,
    exponentiate,
    {kMaxQueryTiles, 1, 1, write_query<KeyWord>, nullptr, score, accumulate, read_output_row}};

}  // namespace mla::cpu
