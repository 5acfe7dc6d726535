// The matrix products of the portable backward pass, between 64 query rows and 64 keys.
//
// Rows of any width pass through smem in slices of 64 columns, between two barriers. Four threads
// load each row. The results have 64 rows, and a wave computes 16 of those: a "unit" is those rows
// and one of two halves of the columns.
#pragma once

#include "kernels/hip/output_tile.hpp"
#include "kernels/ops/backward/attention.hpp"

namespace mla::gpu::hip::backward {

inline constexpr int kSide = 2 * kTileRows;  // the query rows of a block, and the keys of a tile
inline constexpr int kRowThreads = 4;
inline constexpr int kThreads = kSide * kRowThreads;
inline constexpr int kSliceCols = kOutTileCols;
inline constexpr int kHalves = 2;
inline constexpr int kRowTiles = kSide / kMmaSize;
inline constexpr int kWaveUnits = kHalves * kRowTiles / (kThreads / kWaveLanes);

// The row that this thread loads, and its place among that row's threads.
MLA_DEVICE int own_row() { return unhoisted_thread_index() / kRowThreads; }
MLA_DEVICE int own_part() { return unhoisted_thread_index() % kRowThreads; }

// The first of this wave's rows of a result, and the half that one of its units has.
MLA_DEVICE int wave_row() { return wave_index() % kRowTiles * kMmaSize; }
MLA_DEVICE int half_of(int unit) { return unit + wave_index() / kRowTiles; }

// A float for each pair of a query row and a key. The padding avoids bank conflicts.
struct Pairs {
  alignas(Quad) float at[kSide][kSide + kRowThreads];
};

// A 16-bit row in global memory. One that is absent has width 0.
struct GlobalRow {
  RowParts parts;
  int width;

  MLA_DEVICE static GlobalRow of(const Tensor& tensor, RowIndex at, int width) {
    return {{tensor.row(at), tensor.row(at), kMaxDqk}, width};
  }

  // Returns eight values from column `col`. Those past the row's end are 0.
  MLA_DEVICE Chunk load(int col, bool aligned) const {
    Chunk codes{};
    if (aligned) {
      if (col < width) load_global(codes, parts.column(col));
      return codes;
    }
    // The values are shifted in from the last, which keeps this loop's code small.
    MLA_NO_UNROLL
    for (int own = min(col + kChunkValues, width) - 1; own >= col; --own) {
      MLA_UNROLL
      for (int word = 3; word > 0; --word)
        codes.at[word] = codes.at[word] << 16 | codes.at[word - 1] >> 16;
      codes.at[0] = codes.at[0] << 16 | *reinterpret_cast<const uint16_t*>(parts.column(own));
    }
    return codes;
  }
};

// What one thread loads of a slice.
struct SliceShare {
  static constexpr int kChunks = kSliceCols / kChunkValues / kRowThreads;

  Chunk chunks[kChunks];

  MLA_DEVICE static int index(int i) { return i * kRowThreads + own_part(); }

  MLA_DEVICE void load(const GlobalRow& row, int first_col, bool aligned) {
    MLA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const Chunk loaded = row.load(first_col + index(i) * kChunkValues, aligned);
      // Copy word by word, since clang keeps an array that is only ever copied whole in scratch
      // memory.
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) chunks[i].at[word] = loaded.at[word];
    }
  }

  // Replaces infinities and NaN by 0, since a hidden pair's weight of 0 would not keep them from a
  // sum. They reach the pairs that are not hidden by way of S and dP.
  template <class T>
  MLA_DEVICE void clear_specials() {
    constexpr uint32_t kExponents = std::is_same_v<T, Bf16> ? 0x7f807f80U : 0x7c007c00U;
    constexpr uint32_t kOnes = kExponents & ~(kExponents << 1);
    MLA_UNROLL
    for (int i = 0; i < 4 * kChunks; ++i) {
      uint32_t& word = chunks[i / 4].at[i % 4];
      word &= ~((((word & kExponents) + kOnes) >> 15 & 0x10001U) * 0xffffU);
    }
  }
};

struct Slice {
  TileRows<kSliceCols / kChunkValues> halves[kHalves];

  MLA_DEVICE void store(const SliceShare& share) {
    MLA_UNROLL
    for (int i = 0; i < SliceShare::kChunks; ++i)
      halves[own_row() / kTileRows].at[own_row() % kTileRows][SliceShare::index(i)] =
          share.chunks[i];
  }
};

struct Tiles {
  Slice slices[2];
  union {
    Slice more_slices[2];  // while S and dP are summed
    Pairs pairs[2];        // S and dP, and then dS and P
  };
};

// A query's q and d_out, or a key's k and v.
struct TwoRows {
  GlobalRow score_part;
  GlobalRow value_part;
};

// Leaves S and dP in `pairs`, for the first `rows` query rows. It starts and ends with a barrier.
// A pair's bits depend on its two rows alone, so every sweep gets the same.
template <class T>
MLA_DEVICE void multiply_pairs(const Problem& p, bool aligned, const TwoRows& query,
                               const TwoRows& key, int rows, Tiles& tiles) {
  Scores sums[2][kWaveUnits] = {};
  const auto add = [&](Scores(&to)[kWaveUnits], const Slice& x, const Slice& y) MLA_INLINE_LAMBDA {
    MLA_UNROLL
    for (int step = 0; step < kSliceCols / kMmaDepth; ++step) {
      const Operand own =
          x.halves[wave_row() / kTileRows].read_keys(wave_row() % kTileRows, 0, step);
      MLA_UNROLL
      for (int i = 0; i < kWaveUnits * kScoreSums; ++i)
        Mma::add<T>(
            to[i / kScoreSums][i % kScoreSums], own,
            y.halves[half_of(i / kScoreSums)].read_keys(i % kScoreSums * kMmaSize, 0, step));
      keep_order();
    }
  };
  // A cache's values are its keys' first columns. Where a slice has others, d_out has zeros.
  const Slice& values = p.has_cache() ? tiles.slices[1] : tiles.more_slices[1];
  MLA_NO_UNROLL
  for (int col = 0; col < max(p.d_qk, p.d_v); col += kSliceCols) {
    SliceShare shares[4];
    shares[0].load(query.score_part, col, aligned);
    shares[1].load(key.score_part, col, aligned);
    shares[2].load(query.value_part, col, aligned);
    shares[3].load(key.value_part, col, aligned);
    __syncthreads();
    tiles.slices[0].store(shares[0]);
    tiles.slices[1].store(shares[1]);
    tiles.more_slices[0].store(shares[2]);
    if (!p.has_cache()) tiles.more_slices[1].store(shares[3]);
    __syncthreads();
    if (wave_row() >= rows) continue;
    if (col < p.d_qk) add(sums[0], tiles.slices[0], tiles.slices[1]);
    if (col < p.d_v) add(sums[1], tiles.more_slices[0], values);
  }
  __syncthreads();
  MLA_UNROLL
  for (int i = 0; i < 2 * kWaveUnits; ++i) {
    for_each_key<kLaneLines>([&](int line, int index) MLA_INLINE_LAMBDA {
      tiles.pairs[i / kWaveUnits]
          .at[wave_row() + Mma::line(line)][half_of(i % kWaveUnits) * kTileRows + key_of(index)] =
          score_at(sums[i / kWaveUnits][i % kWaveUnits], line, index);
    });
  }
  __syncthreads();
}

// A wave's 16 rows of dS or P, rounded to be an operand: those of 16 queries, or with kByKeys, of
// 16 keys. A second term holds what rounding the first has lost.
template <class T, bool kByKeys, int kTerms>
class Weights {
 public:
  using Scales = OperandScale<T>[kLaneLines];

  // Calls rescale(line, factor) for what has been accumulated with `scales`.
  template <class Rescale>
  MLA_DEVICE Weights(const Pairs& pairs, Scales& scales, Rescale rescale) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      const auto read = [&](int step, int index) MLA_INLINE_LAMBDA {
        const int own = wave_row() + Mma::line(line);
        const int other = step * kTileRows + key_of(index);
        return kByKeys ? pairs.at[other][own] : pairs.at[own][other];
      };
      if constexpr (OperandScale<T>::kIsNeeded) {
        float largest = 0;
        for_each_key<kHalves>([&](int step, int index) MLA_INLINE_LAMBDA {
          largest = fmaxf(largest, fabsf(read(step, index)));
        });
        rescale(line, scales[line].fit(row_max(largest)));
      }
      for_each_key<kHalves>([&](int step, int index) MLA_INLINE_LAMBDA {
        if (index % 2 != 0) return;
        if (index == 0) keep_order();
        float low = read(step, index) * scales[line].factor();
        float high = read(step, index + 1) * scales[line].factor();
        MLA_UNROLL
        for (int term = 0; term < kTerms; ++term) {
          const uint32_t pair = pair_at(terms_[step][term], line, index) =
              T::encode_pair(low, high);
          low -= T::decode(static_cast<uint16_t>(pair));
          high -= T::decode(pair >> 16);
        }
      });
    }
  }

  // sums += weights * rows, in two slices from column `col`. A unit has one of them. It has two
  // barriers, and only waves with `has_rows` multiply.
  MLA_DEVICE void add_to(OutputTile (&sums)[kWaveUnits], const GlobalRow& row, int col,
                         bool aligned, bool has_rows, Tiles& tiles) const {
    SliceShare shares[kHalves];
    MLA_UNROLL
    for (int half = 0; half < kHalves; ++half)
      shares[half].load(row, col + half * kSliceCols, aligned);
    __syncthreads();
    MLA_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      shares[half].template clear_specials<T>();
      tiles.slices[half].store(shares[half]);
    }
    __syncthreads();
    if (!has_rows) return;
    MLA_UNROLL
    for (int i = 0; i < kWaveUnits * kHalves; ++i) {
      const ValueTile values =
          tiles.slices[half_of(i / kHalves)].halves[i % kHalves].read_values(0);
      MLA_UNROLL
      for (const Operand& term : terms_[i % kHalves])
        sums[i / kHalves].template add<T>(term, values);
      keep_order();
    }
  }

 private:
  Operand terms_[kHalves][kTerms];
};

}  // namespace mla::gpu::hip::backward
