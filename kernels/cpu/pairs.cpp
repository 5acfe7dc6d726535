// Products of bf16 values as they are, by AVX-512 BF16 or by AMX. Both sum over pairs that lie side
// by side: of columns for the scores, and of keys for the output. Weights round to bf16, as on
// GPUs.
#include <immintrin.h>

#include "kernels/cpu/vectors.hpp"

namespace mla::cpu {
namespace {

using Pairs = uint32_t __attribute__((vector_size(sizeof(Floats)), may_alias));
static_assert(2 * kLanes == kProductStep, "a vector of pairs is a step");

// The scores of a tile this long leave no room in L1 for more.
constexpr int kPanels = 2;

// Each round moves one bit of the row's number into the column's.
MLA_INLINE void transpose(Pairs (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Pairs zipped[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const Ints places =
          Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + i % 2 * kLanes / 2;
      zipped[i] = reinterpret_cast<Pairs>(_mm512_permutex2var_epi32(
          reinterpret_cast<__m512i>(rows[i / 2]), reinterpret_cast<__m512i>(places),
          reinterpret_cast<__m512i>(rows[i / 2 + kLanes / 2])));
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Of one step's keys, every other column of a step, from the first or the second.
template <int kParity>
MLA_INLINE void pair_columns(PairTile& tile, int key, int from_col, int to_col) {
  Pairs rows[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    const Pairs even = *reinterpret_cast<const Pairs*>(&tile.rows[key + 2 * i][from_col]);
    const Pairs odd = *reinterpret_cast<const Pairs*>(&tile.rows[key + 2 * i + 1][from_col]);
    rows[i] = kParity == 0 ? (even & 0xffffU) | odd << 16 : even >> 16 | (odd & 0xffff0000U);
  }
  transpose(rows);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    *reinterpret_cast<Pairs*>(&tile.values[to_col + 2 * i + kParity][key / 2]) = rows[i];
}

void pair_values(PairTile& tile, Extent extent) {
  for (int col = 0; col < extent.value_cols; col += kProductStep) {
    for (int key = 0; key < extent.keys; key += kProductStep) {
      pair_columns<0>(tile, key, extent.value_col + col, col);
      pair_columns<1>(tile, key, extent.value_col + col, col);
    }
  }
}

// Rounds halves up, which for weights is as good as to even. A NaN has shown in the sum already.
void pair_weights(Panel& panel, int keys) {
  const auto rounded = [&](int key) {
    return reinterpret_cast<Pairs>(part(panel.scores[key], 0)) + 0x8000U;
  };
  for (int key = 0; key < keys; key += 2)
    part(panel.scores[key / 2], 0) =
        reinterpret_cast<Floats>(rounded(key) >> 16 | (rounded(key + 1) & 0xffff0000U));
}

struct ByVectors {
  template <class Product, class A>
  static void run(Panel* panels, int count, A a, Prefetcher& ahead) {
    multiply<Product, kPanels>(
        panels, count, a, ahead, [](Floats sum, uint32_t pair, Floats factors) -> Floats {
          return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(Pairs{} + pair),
                                  reinterpret_cast<__m512bh>(factors));
        });
  }
};

// AMX's eight registers, each 16 rows of 64 bytes, for the life of an object. The calling thread
// may use them for other shapes in between.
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

// Registers 0 to 3 are the sums of two blocks of `a`, in 4 and 5, with two panels' factors, in 6
// and 7.
struct ByTiles {
  template <class Product, class A>
  static void run(Panel* panels, int count, A a, Prefetcher& ahead) {
    TileRegisters tiles;
    for (int m = 0; m < a.m_count; m += 2 * kLanes) {
      start<Product, 0>(tiles, panels[0], m);
      if (count > 1) start<Product, 1>(tiles, panels[1], m);
      for (int k = 0; k < a.k_count; k += kLanes) {
        ahead.ask(2 * kLanes * kLanes * count);
        tiles.load<4>(a.at(m, k), A::kRowBytes);
        tiles.load<5>(a.at(m + kLanes, k), A::kRowBytes);
        add<Product, 0>(tiles, panels[0], k);
        if (count > 1) add<Product, 1>(tiles, panels[1], k);
      }
      finish<Product, 0>(tiles, panels[0], m);
      if (count > 1) finish<Product, 1>(tiles, panels[1], m);
    }
  }

  template <class Product, int kPanel>
  static void start(TileRegisters& tiles, Panel& panel, int m) {
    if constexpr (Product::kAdds) {
      tiles.load<2 * kPanel>(Product::result(panel) + m);
      tiles.load<2 * kPanel + 1>(Product::result(panel) + m + kLanes);
    } else {
      tiles.clear<2 * kPanel>();
      tiles.clear<2 * kPanel + 1>();
    }
  }

  template <class Product, int kPanel>
  static void add(TileRegisters& tiles, const Panel& panel, int k) {
    tiles.load<6 + kPanel>(Product::factors(panel) + k);
    tiles.add_product<2 * kPanel, 4, 6 + kPanel>();
    tiles.add_product<2 * kPanel + 1, 5, 6 + kPanel>();
  }

  template <class Product, int kPanel>
  static void finish(TileRegisters& tiles, Panel& panel, int m) {
    tiles.store<2 * kPanel>(Product::result(panel) + m);
    tiles.store<2 * kPanel + 1>(Product::result(panel) + m + kLanes);
  }
};

template <class By>
void score(Panel* panels, int count, const PairTile& tile, Extent extent, Prefetcher& ahead) {
  By::template run<Scoring>(
      panels, count,
      Matrix<uint32_t, kMaxDqk / 2, 1>{reinterpret_cast<const uint32_t*>(tile.rows), extent.keys,
                                       extent.depth / 2},
      ahead);
}

template <class By>
void accumulate(Panel* panels, int count, const PairTile& tile, Extent extent, Prefetcher& ahead) {
  for (int i = 0; i < count; ++i) pair_weights(panels[i], extent.keys);
  By::template run<Accumulating>(
      panels, count,
      Matrix<uint32_t, PairTile::kKeys / 2, 1>{reinterpret_cast<const uint32_t*>(tile.values),
                                               extent.value_cols, extent.keys / 2},
      ahead);
}

}  // namespace

constinit const Products<PairTile> kAmxProducts{kPanels, pair_values, score<ByTiles>,
                                                accumulate<ByTiles>};
constinit const Products<PairTile> kAvx512Bf16Products{kPanels, pair_values, score<ByVectors>,
                                                       accumulate<ByVectors>};

}  // namespace mla::cpu
