// Products of bf16 values without conversion, by AVX-512 BF16 or by AMX.
#include "kernels/cpu/pairs.hpp"

namespace mla::cpu {
namespace {

static_assert(2 * kLanes == kProductStep, "a vector of pairs is a step");

using Weights = Matrix<uint32_t, Bf16Tile::kKeys / 2, 1>;

// Transposes 16 x 16 words. Each round moves one bit of the row index into the column index.
MLA_INLINE void transpose(Words (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Words zipped[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const Ints places =
          Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + i % 2 * kLanes / 2;
      zipped[i] = reinterpret_cast<Words>(_mm512_permutex2var_epi32(
          reinterpret_cast<__m512i>(rows[i / 2]), reinterpret_cast<__m512i>(places),
          reinterpret_cast<__m512i>(rows[i / 2 + kLanes / 2])));
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Interleaves the V rows of each two keys. Of every 32 columns, the first list gets 0 to 3, 8 to 11
// and so on, and the second list gets the rest.
void pair_values(Bf16Tile& tile, Extent extent) {
  for (int key = 0; key < extent.keys; key += 2) {
    const uint16_t* row = value_of(key, tile, extent);
    for (int list = 0; list < extent.value_cols / kLanes; list += 2, row += kProductStep) {
      const __m512i even = _mm512_loadu_si512(row);
      const __m512i odd = _mm512_loadu_si512(row + kMaxDqk);
      _mm512_store_si512(&tile.values[list][key / 2], _mm512_unpacklo_epi16(even, odd));
      _mm512_store_si512(&tile.values[list + 1][key / 2], _mm512_unpackhi_epi16(even, odd));
    }
  }
}

void read_row(const QueryTile& q_tile, int row, float factor, Extent extent, float* to) {
  for (int list = 0; list < extent.value_cols / kLanes; ++list) {
    const Column* both = q_tile.out + ptrdiff_t{list / 2} * 2 * kQueryTileRows + row;
    const Ints places =
        Ints{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23} + list % 2 * kLanes / 2;
    _mm512_storeu_ps(to + ptrdiff_t{list} * kLanes,
                     _mm512_permutex2var_ps(part(both[0], 0), reinterpret_cast<__m512i>(places),
                                            part(both[kQueryTileRows], 0)) *
                         factor);
  }
}

// A query tile's weights, rounded and transposed for P V.
class Probabilities {
 public:
  void take(QueryTile& q_tile, Extent extent) {
    for (int key = 0; key < extent.keys; key += kProductStep) {
      Words rows[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) rows[i] = weight_pairs(q_tile, key + 2 * i, 0);
      transpose(rows);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) *reinterpret_cast<Words*>(&words_[i][key / 2]) = rows[i];
    }
    rescale_output(q_tile, extent);
  }

  Weights weights(Extent extent) const { return {words_[0], kQueryTileRows, extent.keys / 2}; }

 private:
  alignas(Column) uint32_t words_[kQueryTileRows][Bf16Tile::kKeys / 2];
};

struct ByVectors {
  static constexpr int kQueryTiles = kMaxQueryTiles;
  static constexpr int kParts = 2;

  static constexpr auto kAddPair = [](Floats sum, uint32_t pair, Floats factors) -> Floats {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(Words{} + pair),
                            reinterpret_cast<__m512bh>(factors));
  };

  static constexpr auto score = score_pairs<kAddPair>;

  static void accumulate(QueryTile* q_tiles, int count, const Bf16Tile& tile, Extent extent,
                         Prefetcher& ahead) {
    for (int i = 0; i < count; ++i) {
      Probabilities probabilities;
      probabilities.take(q_tiles[i], extent);
      multiply<true, kQueryTiles>(probabilities.weights(extent), ValuePairs{tile.values[0]},
                                  Output{q_tiles[i].out}, extent.value_cols / kLanes, ahead,
                                  kAddPair);
    }
  }
};

// Configures AMX's eight tile registers, each 16 rows of 64 bytes, for the life of the object. The
// calling thread may use them with other shapes between calls.
class TileRegisters {
 public:
  TileRegisters() { asm volatile("ldtilecfg %0" ::"m"(kShapes)); }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  ~TileRegisters() { asm volatile("tilerelease"); }

  template <int kTile>
  void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }

  template <int kTile>
  void load(const void* from, int64_t row_bytes = sizeof(Column)) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(row_bytes)
                 : "memory");
  }

  // As load(), for data that need not stay in L1.
  template <int kTile>
  void stream(const void* from, int64_t row_bytes = sizeof(Column)) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(row_bytes)
                 : "memory");
  }

  template <int kTile>
  void store(Column* to) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(kTile), "r"(to), "r"(sizeof(Column))
                 : "memory");
  }

  template <int kSum, int kLeft, int kRight>
  void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

// Registers 0 to 3 accumulate the products of two query tiles, in 6 and 7, with two blocks of the
// KV tile, in 4 and 5. The query tiles stay in L1 while the KV tile streams past.
struct ByTiles {
  static constexpr int kQueryTiles = 2;
  // Long tiles, since accumulators are slow to load and store.
  static constexpr int kParts = kMaxParts;

  static void score(QueryTile* q_tiles, int count, const Bf16Tile& tile, Extent extent,
                    Prefetcher& ahead) {
    TileRegisters tiles;
    for (int key = 0; key < extent.keys; key += kProductStep) {
      const KeyPairs keys = keys_from(key, tile, extent);
      for_each_sum(count, [&](auto sum) { tiles.clear<sum>(); });
      for (int k = 0; k < keys.k_count; k += kLanes) {
        ahead.ask(kSumTerms * 2 * count);
        for_each_sum(count, [&](auto sum) {
          if (sum < 2)
            tiles.stream<kBlock + sum % 2>(keys.at(sum * kLanes, k), KeyPairs::kRowBytes);
          if (sum % 2 == 0) tiles.load<kQueryTile + sum / 2>(q_tiles[sum / 2].q + k);
          tiles.add_product<sum, kBlock + sum % 2, kQueryTile + sum / 2>();
        });
      }
      for_each_sum(count, [&](auto sum) {
        tiles.store<sum>(q_tiles[sum / 2].scores + key + sum % 2 * kLanes);
      });
    }
  }

  static void accumulate(QueryTile* q_tiles, int count, const Bf16Tile& tile, Extent extent,
                         Prefetcher& ahead) {
    Probabilities probabilities[kQueryTiles];
    for (int i = 0; i < count; ++i) probabilities[i].take(q_tiles[i], extent);
    TileRegisters tiles;
    for (int list = 0; list < extent.value_cols / kLanes; list += 2) {
      const auto out = [&](int sum) { return Output{q_tiles[sum / 2].out}[list + sum % 2]; };
      for_each_sum(count, [&](auto sum) { tiles.stream<sum>(out(sum)); });
      for (int k = 0; k < extent.keys / 2; k += kLanes) {
        ahead.ask(kSumTerms * 2 * count);
        for_each_sum(count, [&](auto sum) {
          if (sum < 2) tiles.stream<kBlock + sum % 2>(tile.values[list + sum] + k);
          if (sum % 2 == 0)
            tiles.load<kQueryTile + sum / 2>(probabilities[sum / 2].weights(extent).at(0, k),
                                             Weights::kRowBytes);
          tiles.add_product<sum, kQueryTile + sum / 2, kBlock + sum % 2>();
        });
      }
      for_each_sum(count, [&](auto sum) { tiles.store<sum>(out(sum)); });
    }
  }

 private:
  static constexpr int kBlock = 4;
  static constexpr int kQueryTile = 6;
  static constexpr int kSumTerms = kLanes * kLanes;

  template <class Visit>
  MLA_INLINE static void for_each_sum(int q_tiles, Visit visit) {
    visit(std::integral_constant<int, 0>());
    visit(std::integral_constant<int, 1>());
    if (q_tiles == 1) return;
    visit(std::integral_constant<int, 2>());
    visit(std::integral_constant<int, 3>());
  }
};

template <class By>
constexpr Products<Bf16Tile> kProducts{By::kQueryTiles,       By::kParts,  2,
                                       write_query<uint32_t>, pair_values, By::score,
                                       By::accumulate,        read_row};

}  // namespace

constinit const Products<Bf16Tile> kAmxProducts = kProducts<ByTiles>;
constinit const Products<Bf16Tile> kAvx512Bf16Products = kProducts<ByVectors>;

}  // namespace mla::cpu
