// Brings 32 queries or keys into shared memory, by way of registers so that the loads of one tile
// overlap the arithmetic of the tile before.
#pragma once

#include "kernels/common/problem.hpp"
#include "kernels/hip/mma.hpp"

namespace mla::hip {

struct Tile {
  static constexpr int kRows = kMmaDepth;
  static constexpr int kRowChunks = kMaxDqk / kChunkValues;

  // One chunk of padding starts each row in another bank. Absent rows, and columns past d_qk, are
  // 0.
  Chunk chunks[kRows][kRowChunks + 1];
  uint8_t present[kRows];
};

// Each thread serves one row, and takes every kRowThreads-th chunk of it.
template <int kThreads>
class TileLoader {
 public:
  MLA_DEVICE static int row() { return thread_index() / kRowThreads; }

  MLA_DEVICE void fetch(const Problem& p, const SplitTensor& tensor, RowIndex at, bool present) {
    source_ = present ? tensor.row(at) : SplitRow{};
    if (!p.aligned) return;
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int col = chunk(step) * kChunkValues;
      Chunk loaded{};
      if (present && col < p.d_qk) loaded = *reinterpret_cast<const Chunk*>(source_.column(col));
      // Word by word: clang keeps an array that is only ever copied whole in scratch memory.
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) chunks_[step].at[word] = loaded.at[word];
    }
  }

  // Replaces the tile's contents, between two barriers.
  MLA_DEVICE void commit(const Problem& p, Tile& tile) const {
    __syncthreads();
    const bool present = source_.latent != nullptr;
    if (chunk(0) == 0) tile.present[row()] = present ? 1 : 0;
    if (p.aligned) {
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (chunk(step) < Tile::kRowChunks) tile.chunks[row()][chunk(step)] = chunks_[step];
      }
    } else {
      auto* words = reinterpret_cast<uint32_t*>(tile.chunks[row()]);
      MLA_NO_UNROLL
      for (int col = 2 * chunk(0); col < kMaxDqk; col += 2 * kRowThreads) {
        words[col / 2] = present ? value(p, col) | value(p, col + 1) << 16 : 0;
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kRowThreads = kThreads / Tile::kRows;
  static constexpr int kSteps = ceil_div(Tile::kRowChunks, kRowThreads);

  MLA_DEVICE static int chunk(int step) {
    return step * kRowThreads + thread_index() % kRowThreads;
  }

  MLA_DEVICE uint32_t value(const Problem& p, int col) const {
    return col < p.d_qk ? *reinterpret_cast<const uint16_t*>(source_.column(col)) : 0;
  }

  SplitRow source_;
  Chunk chunks_[kSteps];
};

}  // namespace mla::hip
