// The int16 products of the CPU kernel, which take half the instructions of float ones. The file is
// compiled for AVX2 and for AVX-512 VNNI, and MLA_SIMD names the table that it defines.
//
// Every sum is over 64 terms. Its two vectors are scaled to norms whose product is just under 2^31,
// so by the Cauchy-Schwarz inequality the sum fits an int32, and a typical value keeps 13 bits or
// more.
//
// - In Q K^T those vectors are groups of a query's and a key's columns. A group whose rounding
//   would move a logit too far, as with outlier channels, is multiplied in float instead.
// - In P V they are a row of P and a column of V. Each key's value is first divided by its norm,
//   and its weights multiplied by that, so that a large key does not take the bits of the others.
#include "kernels/cpu/vectors.hpp"

namespace mla::cpu {
namespace {

static_assert(FloatTile::kKeys == kGroupCols, "both products sum as many terms");

// Rounding adds up to 4 to each norm.
constexpr float kKeyNorm = 32760;  // of K and V, whose values then fit an int16 too
constexpr float kRowNorm = 65500;  // of Q and P
constexpr float kMaxInt16 = INT16_MAX;
static_assert((kKeyNorm + 4) * (kRowNorm + 4) < 0x1p31F, "a sum fits an int32");

// The floor of a scale, which keeps its reciprocal finite where all values are 0.
constexpr float kMinScale = 0x1p-70F;

// The standard deviation of a logit's rounding error that a tile may have, in base 2.
constexpr float kErrorBudget = 4e-4F * kLog2e;

constexpr int kGroupVectors = kGroupCols / kLanes;
constexpr int kGroupWords = kGroupCols / 2;

#ifdef __AVX512F__
// The masked forms avoid a false warning from GCC 12.
Floats root(Floats x) { return _mm512_maskz_sqrt_ps(UINT16_MAX, x); }
Words nearest(Floats x) { return reinterpret_cast<Words>(_mm512_maskz_cvtps_epi32(UINT16_MAX, x)); }

constexpr auto kAddPair = [](Ints sum, uint32_t pair, Floats factors) {
  // With the intrinsic, GCC 12 copies every accumulator to another register and back.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(Words{} + pair), "v"(factors));
  return sum;
};
#else
Floats root(Floats x) { return _mm256_sqrt_ps(x); }
Words nearest(Floats x) { return reinterpret_cast<Words>(_mm256_cvtps_epi32(x)); }

constexpr auto kAddPair = [](Ints sum, uint32_t pair, Floats factors) {
  sum += reinterpret_cast<Ints>(_mm256_madd_epi16(reinterpret_cast<__m256i>(Words{} + pair),
                                                  reinterpret_cast<__m256i>(factors)));
  // Otherwise GCC regroups the additions, and runs out of registers.
  asm("" : "+x"(sum));
  return sum;
};
#endif

// Rounds two vectors to int16, and returns a word of both for each lane.
Floats paired(Floats low, Floats high) {
  return reinterpret_cast<Floats>((nearest(low) & 0xffff) | nearest(high) << 16);
}

// The factor from int16 values back to floats, for vectors with these sums of squares.
Floats key_scale(Floats squares) { return larger(root(squares) / kKeyNorm, Floats{} + kMinScale); }

// The same for rows of Q or P, which also need their largest magnitudes.
Floats row_scale(Floats squares, Floats largest) {
  return larger(root(squares) / kRowNorm, larger(largest / kMaxInt16, Floats{} + kMinScale));
}

// Returns, in lane i, the sum of the lanes of vector_of(first + i), for kCount vectors.
template <int kCount, class VectorOf>
MLA_INLINE Floats sum_each(int first, VectorOf vector_of) {
  if constexpr (kCount == 1) {
    return vector_of(first);
  } else {
    return add_neighbours(sum_each<kCount / 2>(first, vector_of),
                          sum_each<kCount / 2>(first + kCount / 2, vector_of));
  }
}

// Returns the largest of `count` numbers that are not negative, or NaN if there is one.
float largest_of(const float* numbers, int count) {
  uint32_t bits = 0;
  for (int i = 0; i < count; ++i) bits = max(bits, bit_cast<uint32_t>(numbers[i]));
  return bit_cast<float>(bits);
}

// A word of Q or K pairs two columns that are kLanes apart.
void write_rounded_query(QueryTile& q_tile, int row, Extent extent, const float* from) {
  write_query<float>(q_tile, row, extent, from);
  for (int group = 0; group < extent.depth / kGroupCols; ++group, from += kGroupCols) {
    Floats lane_squares{};
    Floats lane_largest{};
    for (int v = 0; v < kGroupVectors; ++v) {
      const auto values = load<Floats>(from + v * kLanes);
      lane_squares += values * values;
      lane_largest = larger(lane_largest, larger(values, -values));
    }
    const Floats squares = sum_each<kLanes>(0, [&](int) { return lane_squares; });
    const auto lanes = bit_cast<Vector<float, kLanes>>(lane_largest);
    const Floats scale = row_scale(squares, Floats{} + largest_of(lanes.at, kLanes));
    // Each side's rounding errors have a deviation of 1 / sqrt(12), and meet the other side's norm.
    const Floats key_side = scale * kKeyNorm;
    q_tile.rounded.errors[group].rows[row] = root((squares + key_side * key_side) / 12)[0];
    q_tile.rounded.scales[group].rows[row] = scale[0];
    for (int v = 0; v < kGroupVectors; v += 2) {
      const auto words = reinterpret_cast<Words>(paired(
          load<Floats>(from + v * kLanes) / scale, load<Floats>(from + (v + 1) * kLanes) / scale));
      for (int lane = 0; lane < kLanes; ++lane)
        store(&q_tile.rounded.pairs[group * kGroupWords + v / 2 * kLanes + lane].rows[row],
              words[lane]);
    }
  }
}

// Fills FloatTile::rounded from the tile's rows.
class TileRounder {
 public:
  TileRounder(FloatTile& tile, Extent extent) : tile_(tile), extent_(extent) {}

  void run() {
    // This many keys stay in L1 between their two passes.
    for (int first = 0; first < extent_.keys; first += kLanes) {
      find_scales(first);
      for (int key = first; key < first + kLanes; ++key) round_key(key);
    }
    for (int v = 0; v < extent_.value_cols / kLanes; ++v) {
      const Floats scale = key_scale(columns_[v]);
      part(tile_.rounded.column_scales[v / kVectors], v % kVectors) = scale;
      columns_[v] = 1 / scale;
    }
    for (int key = 0; key < extent_.keys; key += 2) round_values(key);
  }

 private:
  const Floats* row(int key, int col = 0) const {
    return reinterpret_cast<const Floats*>(tile_.rows[key] + col);
  }

  // Finds the group scales and the value norms of kLanes keys.
  void find_scales(int first) {
    const int value_end = extent_.value_col + extent_.value_cols;
    Floats value_squares{};
    for (int col = 0; col < max(extent_.depth, value_end); col += kGroupCols) {
      const Floats squares = sum_each<kLanes>(first, [&](int key) MLA_INLINE_LAMBDA {
        Floats sum{};
        for (int v = 0; v < kGroupVectors; ++v) sum += row(key, col)[v] * row(key, col)[v];
        return sum;
      });
      if (col >= extent_.value_col && col < value_end) value_squares += squares;
      store(&tile_.rounded.key_scales[col / kGroupCols][first], key_scale(squares));
      store(&key_factors_[col / kGroupCols][first], 1 / key_scale(squares));
    }
    const Floats norms = larger(root(value_squares), Floats{} + kMinScale);
    store(&tile_.rounded.value_norms[first], norms);
    store(&value_factors_[first], 1 / norms);
  }

  // Rounds a key, and adds its normalized value to the columns' sums of squares.
  void round_key(int key) {
    auto* pairs = reinterpret_cast<Floats*>(tile_.rounded.key_pairs[key]);
    for (int group = 0; group < extent_.depth / kGroupCols; ++group) {
      const Floats* values = row(key, group * kGroupCols);
      const float factor = key_factors_[group][key];
      for (int v = 0; v < kGroupVectors; v += 2)
        *pairs++ = paired(values[v] * factor, values[v + 1] * factor);
    }
    const Floats* values = row(key, extent_.value_col);
    const float factor = value_factors_[key];
    for (int v = 0, count = extent_.value_cols / kLanes; v < count; ++v)
      columns_[v] += (values[v] * factor) * (values[v] * factor);
  }

  void round_values(int key) {
    const Floats* low = row(key, extent_.value_col);
    const Floats* high = row(key + 1, extent_.value_col);
    const float low_factor = value_factors_[key];
    const float high_factor = value_factors_[key + 1];
    for (int v = 0, count = extent_.value_cols / kLanes; v < count; ++v)
      part(tile_.rounded.values[v / kVectors][key / 2], v % kVectors) =
          paired(low[v] * low_factor * columns_[v], high[v] * high_factor * columns_[v]);
  }

  FloatTile& tile_;
  Extent extent_;
  // The reciprocals of the group scales and of the value norms.
  float key_factors_[kMaxGroups][FloatTile::kKeys] = {};
  float value_factors_[FloatTile::kKeys] = {};
  // For each column of V, first its sum of squares, and then the reciprocal of its scale.
  Floats columns_[kMaxDv / kLanes] = {};
};

void round_tile(FloatTile& tile, Extent extent) { TileRounder(tile, extent).run(); }

// The `finish` of an int16 product: a sum times a scale for its row, and one for its list's lanes.
template <class ListScales>
struct Scaled {
  using Sum = Ints;

  const float* row_scales;
  ListScales list_scales;

  MLA_INLINE Floats operator()(Ints sum, int m, int list, int vector) const {
    return __builtin_convertvector(sum, Floats) * part(*list_scales[list], vector) * row_scales[m];
  }
};

// Whether a group of columns stays within its share of kErrorBudget.
bool may_round(const QueryTile* q_tiles, int count, const FloatTile& tile, Extent extent,
               int group) {
  float query_error = 0;
  for (int i = 0; i < count; ++i) {
    const float pair[] = {query_error,
                          largest_of(q_tiles[i].rounded.errors[group].rows, kQueryTileRows)};
    query_error = largest_of(pair, 2);
  }
  const float error =
      query_error * largest_of(tile.rounded.key_scales[group], extent.keys) * extent.scale_log2;
  return error * error * static_cast<float>(extent.depth) <=
         kErrorBudget * kErrorBudget * kGroupCols;
}

void score(QueryTile* q_tiles, int count, const FloatTile& tile, Extent extent, Prefetcher& ahead) {
  using KeyPairs = Matrix<uint32_t, count_in<uint32_t>(sizeof *tile.rounded.key_pairs), 1>;
  using Keys = Matrix<float, FloatTile::kStride, 1>;
  for (int i = 0; i < count; ++i)
    __builtin_memset(q_tiles[i].scores, 0, extent.keys * sizeof(Column));
  for (int group = 0; group < extent.depth / kGroupCols; ++group) {
    if (may_round(q_tiles, count, tile, extent, group)) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(tile.rounded.key_pairs);
      const auto scales = in_q_tiles(q_tiles->rounded.scales + group);
      multiply<true, kListsAtOnce>(
          KeyPairs{pairs + group * kGroupWords, extent.keys, kGroupWords},
          in_q_tiles(q_tiles->rounded.pairs + group * kGroupWords), in_q_tiles(q_tiles->scores),
          count, ahead, kAddPair, Scaled<decltype(scales)>{tile.rounded.key_scales[group], scales});
    } else {
      multiply<true, kListsAtOnce>(Keys{tile.rows[0] + group * kGroupCols, extent.keys, kGroupCols},
                                   in_q_tiles(q_tiles->q + group * kGroupCols),
                                   in_q_tiles(q_tiles->scores), count, ahead, kAddTerm);
    }
  }
}

// Multiplies a query tile's weights by their keys' value norms, and rounds them in place to a word
// for each two keys. Returns the rows' scales.
Column round_weights(QueryTile& q_tile, const FloatTile& tile, Extent extent) {
  Column scales;
  for (int v = 0; v < kVectors; ++v) {
    Floats squares{};
    Floats largest{};
    for (int key = 0; key < extent.keys; ++key) {
      const Floats weight = part(q_tile.scores[key], v) *= tile.rounded.value_norms[key];
      squares += weight * weight;
      largest = larger(largest, weight);
    }
    part(scales, v) = row_scale(squares, largest);
    const Floats factor = 1 / part(scales, v);
    for (int key = 0; key < extent.keys; key += 2)
      part(q_tile.scores[key / 2], v) =
          paired(part(q_tile.scores[key], v) * factor, part(q_tile.scores[key + 1], v) * factor);
  }
  return scales;
}

// O += P V. A few columns of V stay in L1 for all the query tiles.
void accumulate(QueryTile* q_tiles, int count, const FloatTile& tile, Extent extent,
                Prefetcher& ahead) {
  using Values = Lists<const Column, count_in<Column>(sizeof *tile.rounded.values)>;
  using ColumnScales = Lists<const Column, 1>;
  using Weights = Matrix<uint32_t, 1, kQueryTileRows>;
  Column scales[kMaxQueryTiles];
  for (int i = 0; i < count; ++i) {
    rescale_output(q_tiles[i], extent);
    scales[i] = round_weights(q_tiles[i], tile, extent);
  }
  for (int list = 0; list < extent.value_cols / kQueryTileRows; list += kListsAtOnce) {
    for (int i = 0; i < count; ++i) {
      const Weights weights{reinterpret_cast<const uint32_t*>(q_tiles[i].scores), kQueryTileRows,
                            extent.keys / 2};
      multiply<true, kListsAtOnce>(
          weights, Values{tile.rounded.values[list]}, Output{Output{q_tiles[i].out}[list]},
          kListsAtOnce, ahead, kAddPair,
          Scaled<ColumnScales>{scales[i].rows, {tile.rounded.column_scales + list}});
    }
  }
}

}  // namespace

constinit const Products<FloatTile> MLA_SIMD{kMaxQueryTiles, 1,     2,          write_rounded_query,
                                             round_tile,     score, accumulate, read_output_row};

}  // namespace mla::cpu
