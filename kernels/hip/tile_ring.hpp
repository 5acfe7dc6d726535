// Brings whole, aligned 16-bit keys into shared memory, a tile ahead of the arithmetic.
//
// NVIDIA GPUs copy asynchronously into a second stage. CDNA has room for only one, so there the
// next tile waits in registers. A tile is fetched in slices of 64 columns, which a kernel spreads
// over its arithmetic: all at once, they would stall the waves that ask for them.
#pragma once

#include "kernels/hip/team.hpp"

namespace mla::hip {

inline constexpr int kRopeChunks = (kMaxDqk - kMaxDv) / kChunkValues;
inline constexpr int kLatentChunks = kRowChunks - kRopeChunks;

#if !MLA_GPU_CUDA
// Reading these for an absent key takes no branch.
MLA_DEVICE_DATA const Chunk kZeroRow[kRowChunks] = {};
#endif

// Only a row's last 64 columns can be in a second buffer.
struct alignas(16) KeyAddress {
  const Chunk* first;
  const Chunk* last;

  MLA_DEVICE static KeyAddress absent() {
#if MLA_GPU_CUDA
    return {};
#else
    return {kZeroRow, kZeroRow};
#endif
  }

  MLA_DEVICE bool is_present() const { return first != absent().first; }
};

struct LatentTile {
  TileChunks chunks;  // absent rows are 0
  // From which each key's score counts: -infinity if it is absent.
  alignas(16) float floors[kTileRows];
};

template <int kThreads>
class TileRing {
 public:
  static constexpr int kSlices = kRowChunks / kRopeChunks;
  static constexpr int kStages = MLA_GPU_CUDA ? 2 : 1;
  using Stages = LatentTile[kStages];

  MLA_DEVICE TileRing(Stages& stages, bool has_rope) : stages_(stages), has_rope_(has_rope) {}

  // Names the keys of the next tile.
  MLA_DEVICE void aim(const KeyAddress* keys) {
    keys_ = keys;
    MLA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) firsts_[pass] = keys[row(pass)].first;
  }

  // No wave may be reading any tile but the latest that commit() gave. Without RoPE the last slice
  // repeats the one before, and goes unused.
  MLA_DEVICE void fetch(int slice) {
    MLA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool is_last = slice >= kSlices - (has_rope_ ? 1 : 2);
      const Chunk* from =
          (is_last ? keys_[row(pass)].last : firsts_[pass] + slice * kRopeChunks) + own_chunk();
#if MLA_GPU_CUDA
      copy_to_shared(&place(slice, pass), from, firsts_[pass] != nullptr);
#else
      // Word by word: clang keeps an array that is only ever copied whole in scratch memory.
      const Chunk loaded = load_global(from);
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) waiting_[slice][pass].at[word] = loaded.at[word];
#endif
    }
  }

  // Of the tile that was fetched, and its keys. The block has met at a barrier afterwards.
  MLA_DEVICE const LatentTile& commit(const KeyAddress* keys) {
    LatentTile& tile = stages_[next_];
#if MLA_GPU_CUDA
    next_ ^= 1;
#else
    __syncthreads();
    MLA_UNROLL
    for (int i = 0; i < kSlices * kPasses; ++i)
      place(i / kPasses, i % kPasses) = waiting_[i / kPasses][i % kPasses];
#endif
    if (const int key = thread_index(); key < kTileRows)
      tile.floors[key] = keys[key].is_present() ? 0 : -kInfinity;
    drain();
    __syncthreads();
    return tile;
  }

  // Lets a tile that was fetched be fetched over.
  MLA_DEVICE static void drain() {
#if MLA_GPU_CUDA
    wait_for_copies();
#endif
  }

 private:
  // Eight threads fetch a row's slice, which is a cache line.
  static constexpr int kPassRows = kThreads / kRopeChunks;
  static constexpr int kPasses = kTileRows / kPassRows;

  MLA_DEVICE static int row(int pass) { return pass * kPassRows + thread_index() / kRopeChunks; }
  MLA_DEVICE static int own_chunk() { return thread_index() % kRopeChunks; }

  MLA_DEVICE Chunk& place(int slice, int pass) const {
    return stages_[next_].chunks[row(pass)][slice * kRopeChunks + own_chunk()];
  }

  Stages& stages_;
  bool has_rope_;
  int next_ = 0;
  const KeyAddress* keys_ = nullptr;
  const Chunk* firsts_[kPasses] = {};
  Chunk waiting_[kSlices][kPasses];
};

}  // namespace mla::hip
