// Brings 32 queries or keys into shared memory as 16-bit values, by way of registers so that the
// loads of one tile overlap the arithmetic of the tile before.
#pragma once

#include "kernels/common/coded_row.hpp"
#include "kernels/common/problem.hpp"
#include "kernels/hip/team.hpp"

namespace mla::hip {

// A code times a float scale does not fit 16 bits, and rounding it would spoil the LSE. A code
// times a power of two does.
struct SplitScale {
  MLA_INLINE explicit SplitScale(float scale)
      : power(bit_cast<float>(bit_cast<uint32_t>(scale) & ~kFraction)),
        residue(
            bit_cast<float>((bit_cast<uint32_t>(scale) & kFraction) | bit_cast<uint32_t>(1.0F))) {}

  static constexpr uint32_t kFraction = (1U << 23) - 1;
  float power;    // with the sign
  float residue;  // from 1 to 2
};

struct Tile {
  // No float scale covers fewer columns.
  static constexpr int kResidueCols = 1 << packing_of(Format::kFp8Of656).coding.group_log2;

  TileChunks chunks;  // absent rows, and columns past d_qk, are 0
  float residues[ceil_div(kMaxDqk, kResidueCols)][kTileRows];  // what the values still lack
  uint8_t present[kTileRows];

  MLA_DEVICE float residue(int row, int col) const { return residues[col / kResidueCols][row]; }
};

// Each thread serves one row, and takes every kRowThreads-th chunk of it.
template <class T, int kThreads, bool kQuantized>
class TileLoader {
 public:
  MLA_DEVICE static int row() { return thread_index() / kRowThreads; }

  // With `has_value`, the row's separate value goes in from column kSeparateCols.
  MLA_DEVICE void fetch(const Problem& p, const CodedTensor& tensor, RowIndex at, bool present,
                        bool has_value) {
    constexpr Code kOwn = std::is_same_v<T, Bf16> ? Code::kBf16 : Code::kFp16;
    present_ = present;
    source_ = CodedRow(tensor, present ? at : RowIndex{},
                       kQuantized ? tensor.coding : Coding{kOwn, kOwn});
    value_ = has_value && present ? p.values.row(at) : nullptr;
    if (!p.aligned) return;
    const int first = first_chunk();
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Chunk loaded = load(p, first + step * kRowThreads, true);
      // Word by word: clang keeps an array that is only ever copied whole in scratch memory.
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) chunks_[step].at[word] = loaded.at[word];
    }
  }

  // Replaces the tile's contents, between two barriers. Returns whether any residue is not 1.
  MLA_DEVICE bool commit(const Problem& p, Tile& tile) const {
    __syncthreads();
    const int first = first_chunk();
    if (first == 0) tile.present[row()] = present_ ? 1 : 0;
    if (p.aligned) {
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int index = first + step * kRowThreads;
        if (index < kRowChunks) tile.chunks[row()][index] = chunks_[step];
      }
    } else {
      MLA_NO_UNROLL
      for (int index = first; index < kRowChunks; index += kRowThreads)
        tile.chunks[row()][index] = load(p, index, false);
    }
    if constexpr (kQuantized) return __syncthreads_count(widen(p, tile) ? 1 : 0) != 0;
    __syncthreads();
    return false;
  }

 private:
  static constexpr int kRowThreads = kThreads / kTileRows;
  static constexpr int kSteps = ceil_div(kRowChunks, kRowThreads);
  // Narrow codes leave this word of a chunk free for their scale.
  static constexpr int kScaleWord = 3;

  MLA_DEVICE static int first_chunk() { return unhoisted_lane_index() % kRowThreads; }

  MLA_DEVICE bool exists(const Problem& p, int col) const { return present_ && col < p.d_qk; }

  MLA_DEVICE Chunk load(const Problem& p, int index, bool aligned) const {
    const int col = index * kChunkValues;
    if (value_ != nullptr && col >= kSeparateCols) {
      const int within = col - kSeparateCols;
      return within < p.d_v ? CodedRow(value_).load(within, p.d_v, aligned) : Chunk{};
    }
    if (!exists(p, col)) return {};
    Chunk codes = source_.load(col, p.d_qk, aligned);
    if (source_.is_scaled(col)) codes.at[kScaleWord] = source_.load_scale(col);
    return codes;
  }

  // Converts this thread's chunks where they lie. As a loop, since it has code for every format.
  MLA_DEVICE bool widen(const Problem& p, Tile& tile) const {
    bool has_residues = false;
    MLA_NO_UNROLL
    for (int index = first_chunk(); index < kRowChunks; index += kRowThreads) {
      const int col = index * kChunkValues;
      float residue = 1;
      if (exists(p, col)) {
        const Chunk codes = tile.chunks[row()][index];
        float factor = source_.is_scaled(col) ? source_.decode_scale(codes.at[kScaleWord]) : 1.0F;
        if (source_.coding().scale == Code::kFloat) {
          residue = SplitScale(factor).residue;
          factor = SplitScale(factor).power;
        }
        tile.chunks[row()][index] =
            rounded<T>(scaled(decode(codes, source_.code(col), source_.coding()), factor));
      }
      if (col % Tile::kResidueCols == 0) tile.residues[col / Tile::kResidueCols][row()] = residue;
      has_residues |= residue != 1.0F;
    }
    return has_residues;
  }

  bool present_ = false;
  CodedRow source_;
  char* value_ = nullptr;
  Chunk chunks_[kSteps];
};

}  // namespace mla::hip
