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

// The int16 products give this many columns of a query or key one scale.
inline constexpr int kGroupCols = 64;
inline constexpr int kMaxGroups = kMaxDqk / kGroupCols;

// One value for each row of a query tile. In the 16-bit products, each is a pair of values.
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

  // Q as the int16 products take it.
  struct {
    Column pairs[kMaxDqk / 2];
    Column scales[kMaxGroups];
    Column errors[kMaxGroups];  // the expected error of a group's score, for a key scale of 1
  } rounded;
};

// The sizes of what a KV tile holds, after padding with zeros.
struct Extent {
  int keys;
  int depth;
  int value_col;
  int value_cols;
  float scale_log2;  // the factor from a score to a logit
};

// V for products that sum over pairs of keys. Each Column is sixteen columns of two keys. The odd
// length spreads a key over the sets of L1.
template <int kKeys>
using PairedValues = Column[kMaxDv / kQueryTileRows][kKeys / 2 + 1];

struct alignas(64) FloatTile {
  using Value = float;
  static constexpr int kKeys = kTileKeys;
  // With an odd number of cache lines to a row, a column is spread over every set of L1.
  static constexpr int kStride = kMaxDqk + 16;
  float rows[kKeys][kStride];

  // The same keys as the int16 products take them.
  struct {
    Column key_pairs[kKeys][kMaxDqk / 2 / kQueryTileRows + 1];
    PairedValues<kKeys> values;
    Column column_scales[kMaxDv / kQueryTileRows];
    float key_scales[kMaxGroups][kKeys];
    float value_norms[kKeys];
  } rounded;
};

// The KV tile for the instructions that multiply bf16 values two at a time.
struct alignas(64) Bf16Tile {
  using Value = uint16_t;
  static constexpr int kKeys = kMaxParts * kTileKeys;
  uint16_t rows[kKeys][kMaxDqk];
  PairedValues<kKeys> values;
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
  int parts;        // the parts of a KV tile
  int word_values;  // the values of a key that one lane multiplies at once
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

// What a row of a bias does to up to kTileKeys keys.
struct BiasSummary {
  uint64_t visible;  // a bit for each key whose bias is not -infinity
  bool adds;         // whether any of those has a bias other than 0
};

// c = a b, or with `adds` c += a b, for row-major floats. Only `a` may be transposed, by its
// strides.
struct Matmul {
  static constexpr int kRowStep = 4;
  static constexpr int kColStep = 16;

  float* c;
  int c_stride;
  const float* a;
  int a_row_stride;
  int a_depth_stride;
  const float* b;
  int b_stride;
  int rows;  // a multiple of kRowStep
  int cols;  // a multiple of kColStep
  int depth;
  bool adds = false;
};

struct Simd {
  // These convert `count` values to floats.
  using ToFloats = void (*)(const char* from, float* to, int count);
  ToFloats bf16_to_floats;
  ToFloats fp16_to_floats;
  ToFloats q8_to_floats;

  // Converts 8-bit or 4-bit codes to floats, times `scale`.
  void (*dequantize)(Minifloat format, const uint8_t* from, float scale, float* to, int count);

  // Whether any number in `count` Columns is infinite or NaN. `exponents` has the bits of a word
  // that are the exponents of its numbers.
  bool (*has_special)(const void* columns, int count, uint32_t exponents);

  BiasSummary (*summarize_bias)(const float (&bias)[kTileKeys]);

  // Turns scores into logits in base 2, soft-capped unless `cap2` is 0.
  void (*to_logits)(QueryTile& q_tile, float cap2, Extent extent);

  // Sets to -infinity the scores of `keys` keys whose bit is clear in their row's word of `seen`.
  void (*hide)(Column* scores, int keys, const uint64_t* seen);

  // Turns scores into weights and advances the running max and sum, as Softmax does.
  void (*softmax)(QueryTile& q_tile, float scale, Extent extent);

  // For the backward pass. `exponentiate` replaces `count` values, none positive, by their powers
  // of two.
  void (*matmul)(const Matmul& m);
  void (*exponentiate)(float* values, int count);

  Products<FloatTile> products;
};

extern const Simd kAvx512Simd;
extern const Simd kAvx2Simd;
extern const Simd kPortableSimd;

extern const Products<FloatTile> kAvx512Int16Products;
extern const Products<FloatTile> kAvx2Int16Products;

// The first two go with kAvx512Simd, and the last with kPortableSimd.
extern const Products<Bf16Tile> kAmxProducts;
extern const Products<Bf16Tile> kAvx512Bf16Products;
extern const Products<Bf16Tile> kNeonBf16Products;

}  // namespace mla::cpu
