// The ring that joins the kernel's roles, and everything else in shared memory.
//
// A tile holds 64 keys as the cache stores them. Each goes
//   loader --loaded--> scorer --scored--> both accumulators --freed--> loader
// where an arrow is a barrier. The label goes with `loaded`; the probabilities, the factors and a
// segment's normalizers go with `scored`. The loader writes each segment before `announced`, and
// sends at least one tile of it. The queries and the tables of the softmax are the scorer's own.
#pragma once

#include "kernels/hopper/meeting.cuh"

namespace mla::hopper::quantized {

// The longest row. As an odd number of chunks, it starts eight rows in eight different banks.
inline constexpr int kPitch = packing_of(Format::kFp8Of656).token_bytes;
static_assert(kPitch % (2 * kChunkBytes) == kChunkBytes, "rows must not share banks");

inline constexpr int kMaxAtoms = kMaxDqk / kAtomCols;

inline constexpr int kScorerBarrier = 1;

// Where a row's scales are in a tile. Those that the cache keeps apart follow the row.
MLA_INLINE constexpr int scale_offset(Format format) {
  const Packing packing = packing_of(format);
  return packing.trailing_bytes != 0 ? packing.row_bytes() : packing.scale_offset;
}

// A wgmma counts keys in places: 16 of them are the rows of a warp's scores, or one step of P V.
// This gives the key in place `index`, below 8; the next key is 8 places on. The order lets both
// products read a tile with no bank conflict.
MLA_DEVICE int key_in_place(int index) { return index % 2 == 0 ? index : 8 + ((index - 1) ^ 4); }

template <int kRows>
struct Shared {
  static constexpr int kStages = kRows == kMmaRows ? 3 : 4;
  // Each stage can hold another, while one is written out.
  static constexpr int kOpenSegments = kStages + 1;

  struct OpenSegment {
    alignas(8) float normalizers[kRows];
    float lse2[kRows];
    Destination segment;  // of no rows: the block has no more work
    bool has_new_queries;
  };

  struct Stage {
    TileLabel label;
    alignas(16) uint64_t seen[kRows];  // a bit for each key, with TileLabel::kMasked
    alignas(8) float factors[kRows];   // by which the accumulators shrink before adding the tile
    Format format;
    bool has_factors;
    Barrier loaded;
    Barrier scored;
    Barrier freed;
  };

  Part<kMaxAtoms, kRows> q;
  Part<1, kRows> probabilities[kStages];
  alignas(128) char tiles[kStages][kTileKeys * kPitch];
  Stage stages[kStages];
  OpenSegment segments[kOpenSegments];
  Barrier announced[kOpenSegments];
  Meeting meeting;
  RowView views[kMmaRows];  // the loader's own

  Chunk q_exponents;               // the largest that each warp met
  alignas(8) float maxima[kRows];  // that the weights are taken against
  alignas(8) float by_warp[kGroupWarps][kRows];

  MLA_DEVICE void init_barriers() {
    MLA_UNROLL
    for (Stage& stage : stages) {
      stage.loaded.init(kGroupThreads);
      stage.scored.init(kGroupThreads);
      stage.freed.init(kSides * kGroupThreads);
    }
    MLA_UNROLL
    for (Barrier& barrier : announced) barrier.init(1);
  }

  // Calls `body` with each segment, once it is announced.
  template <class Body>
  MLA_DEVICE void for_each_segment(Body body) {
    for (RingCursor<kOpenSegments> at;; at.advance()) {
      announced[at.index].sleep_until(at.parity);
      if (uniform(segments[at.index].segment.block.rows) == 0) return;
      body(segments[at.index]);
    }
  }
};

// A thread's accumulators have two of every 8 query rows.
MLA_DEVICE int query_row(int lane, int index) { return lane % 4 * 2 + value_column(index); }

// Reads a table's entries for those rows.
template <int kCount>
MLA_DEVICE void read_by_row(int lane, const float* table, float (&mine)[kCount]) {
  MLA_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    const float2 two = *reinterpret_cast<const float2*>(table + query_row(lane, i));
    mine[i] = two.x;
    mine[i + 1] = two.y;
  }
}

}  // namespace mla::hopper::quantized
