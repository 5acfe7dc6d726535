// The arithmetic of the CPU kernel, which is compiled once for each instruction set.
//
// Query rows lie across the lanes: a panel is 16 rows, stored transposed. Both products are then
// sums of a broadcast key value times a vector, and the softmax needs no horizontal step.
#pragma once

#include "kernels/common/plan.hpp"

namespace mla::cpu {

inline constexpr int kPanelRows = 16;

// Products take multiples of this many keys and columns.
inline constexpr int kProductStep = 32;
static_assert(kTileKeys % kProductStep == 0 && kMaxDqk % kProductStep == 0 &&
                  kMaxDv % kProductStep == 0,
              "padding fits");

// A tile has parts of kTileKeys. AMX wants a long one, since it is slow to load and store its sums.
inline constexpr int kMostParts = 4;

// One value for each row of a panel. In a product of pairs, two bf16 values.
struct alignas(64) Column {
  float rows[kPanelRows];
};

struct Panel {
  Column q[kMaxDqk];
  Column scores[kMostParts * kTileKeys];
  Column out[kMaxDv];
  Column max;
  double sum[kPanelRows];  // a float would drift over the millions of keys that one thread may take
};

// What a tile holds, padded with zeros.
struct Extent {
  int keys;
  int depth;
  int value_col;
  int value_cols;
};

struct alignas(64) FloatTile {
  static constexpr int kKeys = kTileKeys;
  float rows[kKeys][kMaxDqk];
};

// For the instructions that multiply bf16 values two at a time.
struct alignas(64) PairTile {
  static constexpr int kKeys = kMostParts * kTileKeys;
  uint16_t rows[kKeys][kMaxDqk];
  uint32_t values[kMaxDv][kKeys / 2];
};

// Asks for the next tile a little at a time, while the products of this one run.
struct Prefetcher {
  static constexpr int kLineBytes = 64;
  static constexpr int kPartSteps = 48;  // about the fewest that both products take for a part

  struct {
    const char* next = nullptr;
    int lines = 0;
  } parts[kMostParts];
  int step_lines = 0;
  int part = 0;

  MLA_INLINE void step() {
    constexpr int kIntoL2 = 2;
    if (parts[part].lines == 0 && part + 1 < kMostParts) ++part;
    auto& [next, lines] = parts[part];
    const int count = lesser(step_lines, lines);
    for (int line = 0; line < count; ++line)
      __builtin_prefetch(next + line * kLineBytes, 0, kIntoL2);
    next += count * kLineBytes;
    lines -= count;
  }
};

// Two panels at once use each key value that is read twice.
inline constexpr int kMostPanels = 2;

template <class Tile>
struct Products {
  // For a tile whose rows are in place; may be null.
  void (*prepare)(Tile& tile, Extent extent);
  // scores = K Q^T
  void (*score)(Panel* panels, int count, const Tile& tile, Extent extent, Prefetcher& ahead);
  // out += V^T scores, which it may overwrite.
  void (*accumulate)(Panel* panels, int count, const Tile& tile, Extent extent, Prefetcher& ahead);
};

struct Simd {
  // Converts 16-bit values to floats.
  using Widen = void (*)(const uint16_t* from, float* to, int count);
  Widen widen_bf16;
  Widen widen_fp16;

  // Converts 8-bit or 4-bit codes to floats, times `scale`.
  void (*widen_minifloat)(Minifloat format, const uint8_t* from, float scale, float* to, int count);

  // Turns scores into weights and advances the running max and sum, as Softmax does.
  // Scales the output to match.
  void (*softmax)(Panel& panel, float scale, Extent extent);

  Products<FloatTile> products;
};

extern const Simd kAvx512Simd;
extern const Simd kAvx2Simd;
extern const Simd kPortableSimd;

// Both go with kAvx512Simd.
extern const Products<PairTile> kAmxProducts;
extern const Products<PairTile> kAvx512Bf16Products;

}  // namespace mla::cpu
