// The arithmetic of the CPU kernel, which is compiled once for each instruction set.
//
// A panel is 16 query rows. Their scores lie across the lanes, so the softmax needs no horizontal
// step. Both products are sums of a broadcast word times a vector.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::cpu {

inline constexpr int kQueryTileRows = 16;

// Products take multiples of this many keys and columns.
inline constexpr int kProductStep = 32;
static_assert(kTileKeys % kProductStep == 0 && kMaxDqk % kProductStep == 0 &&
                  kMaxDv % kProductStep == 0,
              "padding fits");

// A tile has parts of kTileKeys.
inline constexpr int kMaxParts = 4;

// One value for each row of a panel. In a product of pairs, two bf16 values.
struct alignas(64) Column {
  float rows[kQueryTileRows];
};

struct QueryTile {
  Column q[kMaxDqk];
  Column scores[kMaxParts * kTileKeys];
  Column out[kMaxDv];  // in an order that is up to the products, as q is
  Column max;
  Column factors;              // by which the output shrinks before a tile is added
  double sum[kQueryTileRows];  // a float would drift over the millions of keys that one thread may
                               // take
};

// What a tile holds, padded with zeros.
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

// For the instructions that multiply bf16 values two at a time.
struct alignas(64) Bf16Tile {
  using Value = uint16_t;
  static constexpr int kKeys = kMaxParts * kTileKeys;
  uint16_t rows[kKeys][kMaxDqk];
  // Sixteen columns of two keys. The odd length spreads a key over the sets of L1.
  Column values[kMaxDv / kQueryTileRows][kKeys / 2 + 1];
  // Where each step's keys are: in `rows`, or in a cache that has the same layout.
  const uint16_t* steps[kKeys / kProductStep];
};

// Asks for the next tile a little at a time, while the products of this one run. A burst of
// requests would hold up their loads.
struct Prefetcher {
  static constexpr int kLineBytes = 64;

  // The requests of one loop.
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
  float pace = 0;  // lines for each term of a product, which is a word times a Column
  float due = 0;

  // A loop of `steps` with `terms` in all asks for a line at each step, or for none.
  MLA_INLINE Stream spread(int steps, int terms) {
    if (parts[part].lines == 0 && part + 1 < kMaxParts) ++part;
    auto& [next, lines] = parts[part];
    due += pace * static_cast<float>(terms);
    // Asking for a line of L1 costs less than a branch.
    if (due <= 0 || lines == 0) return {reinterpret_cast<const char*>(this), 0};
    const int taken = min(steps, lines);
    const Stream stream{next, taken == steps ? kLineBytes : taken * kLineBytes / steps};
    next += taken * kLineBytes;
    lines -= taken;
    due -= static_cast<float>(taken);
    return stream;
  }

  // For an instruction of many terms.
  MLA_INLINE void ask(int terms) {
    const int lines = static_cast<int>(pace * static_cast<float>(terms)) + 1;
    Stream stream = spread(lines, terms);
    for (int line = 0; line < lines && stream.stride > 0; ++line) stream.step();
  }
};

inline constexpr int kMaxQueryTiles = 4;

template <class Tile>
struct Products {
  // How many to take at once. They share what is read of the tile.
  int q_tiles;
  int parts;  // of a tile
  // Puts a query into `q`, as `score` takes it.
  void (*write_query)(QueryTile& q_tile, int row, Extent extent, const Tile::Value* from);
  // For a tile whose rows are in place; may be null.
  void (*prepare)(Tile& tile, Extent extent);
  // scores = K Q^T
  void (*score)(QueryTile* q_tiles, int count, const Tile& tile, Extent extent, Prefetcher& ahead);
  // out = out * factors + V^T scores
  void (*accumulate)(QueryTile* q_tiles, int count, const Tile& tile, Extent extent,
                     Prefetcher& ahead);
  // A row of the output, times `factor`.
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
