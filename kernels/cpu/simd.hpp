// The interface to the CPU kernel's arithmetic, which is compiled once for each instruction set.
//
// A query tile is 16 rows. Their scores lie across the vector lanes, so the softmax needs no
// horizontal reduction. Both products are sums of a broadcast word times a vector.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::cpu {

inline constexpr int kQueryTileRows = 16;

// Products take multiples of this many keys and columns.
inline constexpr int kProductStep = 32;
static_assert(kTileKeys % kProductStep == 0 && kMaxDqk % kProductStep == 0 &&
                  kMaxDv % kProductStep == 0,
              "padding fits");

// A KV tile has up to this many parts of kTileKeys keys.
inline constexpr int kMaxParts = 4;

// One value for each row of a query tile. In the bf16 products, each is a pair of bf16 values.
struct alignas(64) Column {
  float rows[kQueryTileRows];
};

struct QueryTile {
  Column q[kMaxDqk];
  Column scores[kMaxParts * kTileKeys];
  Column out[kMaxDv];  // the products choose the layout of `out` and of `q`
  Column max;
  Column factors;              // the rescale factors for `out`, applied before a tile is added
  double sum[kQueryTileRows];  // a float would drift over the millions of keys that one thread may
                               // take
};

// The sizes of what a KV tile holds, after padding with zeros.
struct Extent {
  int keys;
  int depth;
  int value_col;
  int value_cols;
};

struct alignas(64) FloatTile {
  using Value = float;
  static constexpr int kKeys = kTileKeys;
  // With an odd number of cache lines to a row, a column is spread over every set of L1.
  static constexpr int kStride = kMaxDqk + 16;
  float rows[kKeys][kStride];
};

// The KV tile for the instructions that multiply bf16 values two at a time.
struct alignas(64) Bf16Tile {
  using Value = uint16_t;
  static constexpr int kKeys = kMaxParts * kTileKeys;
  uint16_t rows[kKeys][kMaxDqk];
  // Each Column is sixteen V columns of two keys. The odd length spreads a key over the sets of L1.
  Column values[kMaxDv / kQueryTileRows][kKeys / 2 + 1];
  // Where each step's keys are: in `rows`, or in a cache that has the same layout.
  const uint16_t* steps[kKeys / kProductStep];
};

// Prefetches the next KV tile a little at a time while this tile's products run. A burst of
// prefetches would delay their loads.
struct Prefetcher {
  static constexpr int kLineBytes = 64;

  // The prefetches of one loop.
  struct Stream {
    const char* next;
    int stride;

    MLA_INLINE void step() {
      constexpr int kIntoL2 = 2;
      __builtin_prefetch(next, 0, kIntoL2);
      next += stride;
    }
  };

  struct {
    const char* next = nullptr;
    int lines = 0;
  } parts[kMaxParts];
  int part = 0;
  // Cache lines to prefetch for each term of a product, which is a word times a Column.
  float pace = 0;
  float due = 0;

  // Returns the prefetches for a loop of `steps` steps with `terms` terms in all: either a line at
  // each step, or none.
  MLA_INLINE Stream spread(int steps, int terms) {
    if (parts[part].lines == 0 && part + 1 < kMaxParts) ++part;
    auto& [next, lines] = parts[part];
    due += pace * static_cast<float>(terms);
    // Prefetching a line that is already in L1 costs less than a branch.
    if (due <= 0 || lines == 0) return {reinterpret_cast<const char*>(this), 0};
    const int taken = min(steps, lines);
    const Stream stream{next, taken == steps ? kLineBytes : taken * kLineBytes / steps};
    next += taken * kLineBytes;
    lines -= taken;
    due -= static_cast<float>(taken);
    return stream;
  }

  // Issues the prefetches that are due for one instruction of many terms, such as an AMX product.
  MLA_INLINE void ask(int terms) {
    const int lines = static_cast<int>(pace * static_cast<float>(terms)) + 1;
    Stream stream = spread(lines, terms);
    for (int line = 0; line < lines && stream.stride > 0; ++line) stream.step();
  }
};

inline constexpr int kMaxQueryTiles = 4;

template <class Tile>
struct Products {
  // The query tiles to take at once, which share the loads of the KV tile.
  int q_tiles;
  int parts;  // the parts of a KV tile
  // Puts a query into `q`, as `score` takes it.
  void (*write_query)(QueryTile& q_tile, int row, Extent extent, const Tile::Value* from);
  // Rearranges a KV tile once its rows are loaded. It may be null.
  void (*prepare)(Tile& tile, Extent extent);
  // scores = K Q^T
  void (*score)(QueryTile* q_tiles, int count, const Tile& tile, Extent extent, Prefetcher& ahead);
  // out = out * factors + V^T scores
  void (*accumulate)(QueryTile* q_tiles, int count, const Tile& tile, Extent extent,
                     Prefetcher& ahead);
  // Copies out a row of the output, times `factor`.
  void (*read_row)(const QueryTile& q_tile, int row, float factor, Extent extent, float* to);
};

struct Simd {
  // Converts 16-bit values to floats.
  using ToFloats = void (*)(const uint16_t* from, float* to, int count);
  ToFloats bf16_to_floats;
  ToFloats fp16_to_floats;

  // Converts 8-bit or 4-bit codes to floats, times `scale`.
  void (*dequantize)(Minifloat format, const uint8_t* from, float scale, float* to, int count);

  // Turns scores into weights and advances the running max and sum, as Softmax does.
  void (*softmax)(QueryTile& q_tile, float scale, Extent extent);

  Products<FloatTile> products;
};

extern const Simd kAvx512Simd;
extern const Simd kAvx2Simd;
extern const Simd kPortableSimd;

// Both go with kAvx512Simd.
extern const Products<Bf16Tile> kAmxProducts;
extern const Products<Bf16Tile> kAvx512Bf16Products;

}  // namespace mla::cpu
