// How the portable kernel skips the tiles that an fp16 mask hides: see gpu/fp16_mask.hpp.
//
// Before its mainloop, a block reads the mask of its rows for a window of tiles. The mainloop then
// runs once for each stretch of tiles that are not hidden.
#pragma once

#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/fp16_mask.hpp"
#include "kernels/hip/scheduler.hpp"

namespace mla::gpu::hip {

// This lives in smem. Its state is written between the barriers of next_stretch().
template <int kRows, int kThreads>
class MaskScan {
 public:
  // Narrows the scheduler's run of keys, and its unmasked span, to the next stretch, which may be
  // empty. Returns whether the split has keys after it. All of the block's threads must call it.
  MLA_DEVICE bool next_stretch(const Problem& p, BlockScheduler& scheduler, bool is_first) {
    __syncthreads();
    if (is_first) start(p, scheduler);
    __syncthreads();
    const int key = uniform(next_key_);
    if (key < uniform(keys_.end) && place_of(key) == 0) classify(p, scheduler.split, key);
    __syncthreads();
    if (thread_index() == 0) take_stretch(scheduler);
    __syncthreads();
    return uniform(keys_.end - next_key_) > 0;
  }

  // Whether the bias is not all zeros for the tile that has a position of the present stretch.
  MLA_DEVICE bool is_mixed(int position) const { return kinds_[place_of(position)] == kMixed; }

  // Returns a row's bias, or null if the row is past the bias's last.
  MLA_DEVICE const uint16_t* row(int index) const { return rows_[index]; }

 private:
  enum Kind : int32_t { kHidden, kClear, kMixed };

  static constexpr int kWindowTiles = 64;
  static constexpr int kTileLanes = kTileKeys / kChunkValues;  // the lanes that read one tile
  static constexpr int kRowsAtOnce = 8;

  MLA_DEVICE int place_of(int position) const {
    return static_cast<unsigned>(position - keys_.begin) / kTileKeys % kWindowTiles;
  }

  MLA_DEVICE void start(const Problem& p, const BlockScheduler& scheduler) {
    const Split& split = scheduler.split;
    if (thread_index() < kRows) {
      const RowIndex at = split.bias_row(p, thread_index());
      rows_[thread_index()] = at.token < p.bias.q_len
                                  ? reinterpret_cast<const uint16_t*>(p.bias.values.row(at))
                                  : nullptr;
    }
    if (thread_index() != 0) return;
    keys_ = {split.runs[0].begin, split.runs[0].end};
    unmasked_ = scheduler.unmasked;
    next_key_ = keys_.begin;
  }

  // Finds the kinds of the window's tiles. One whose bias cannot be read in whole, aligned chunks
  // counts as mixed.
  MLA_DEVICE void classify(const Problem& p, const Split& split, int first_key) {
    const int rows = uniform(split.block.rows);
    const int tiles = uniform(min(ceil_div(keys_.end - first_key, kTileKeys), +kWindowTiles));
    const int first_col = first_key - split.visibility.keys.begin;
    const bool is_readable = is_mask_aligned(p, first_col) && rows_[rows - 1] != nullptr;
    // Of the heads that share a token's bias, one is enough.
    const int row_step = p.bias.values.head_stride == 0 ? p.queries.heads_per_kv.value() : 1;

    MLA_NO_UNROLL
    for (int first = 0; first < tiles; first += kThreads / kTileLanes) {
      const int thread = unhoisted_thread_index();
      const int tile = first + thread / kTileLanes;
      // Lanes past the end of the run read its last chunk again.
      const int last = (keys_.end - first_key - 1) & -kChunkValues;
      const int col = first_col + min(tile * kTileKeys + thread % kTileLanes * kChunkValues, last);
      MaskSummary own(is_readable && tile < tiles && col >= 0 &&
                      col + kChunkValues <= p.bias.kv_len);
      MLA_NO_UNROLL
      for (int row = 0; row < rows + row_step - 1 && !own.is_mixed();
           row += kRowsAtOnce * row_step) {
        MLA_UNROLL
        for (int i = 0; i < kRowsAtOnce; ++i)
          own.read(rows_[min(row + i * row_step, rows - 1)] + col);
      }
      const auto in_whole_tile = [&](bool condition) {
        const int first_lane = lane_index() / kTileLanes * kTileLanes;
        return (lanes_where(!condition) >> first_lane & ((1U << kTileLanes) - 1)) == 0;
      };
      const bool is_clear = in_whole_tile(own.is_clear());
      const bool is_hidden = in_whole_tile(own.is_hidden());
      if (tile < tiles && thread % kTileLanes == 0)
        kinds_[tile] = is_hidden ? kHidden : is_clear ? kClear : kMixed;
    }
  }

  // Passes over hidden tiles, and takes those that follow up to the next hidden one. Stops at the
  // end of the window. The stretch's longest span of clear tiles needs no mask.
  MLA_DEVICE void take_stretch(BlockScheduler& scheduler) {
    int key = next_key_;
    const int end = min(keys_.end, key + (kWindowTiles - place_of(key)) * kTileKeys);
    while (key < end && kinds_[place_of(key)] == kHidden) key += kTileKeys;
    KeyRun& run = scheduler.split.runs[0];
    run.begin = key;
    Span longest{0, 0};
    for (int clear_from = key; key < end && kinds_[place_of(key)] != kHidden;) {
      if (is_mixed(key)) clear_from = key + kTileKeys;
      key += kTileKeys;
      if (key - clear_from > longest.end - longest.begin) longest = {clear_from, key};
    }
    run.end = min(key, end);
    next_key_ = key;
    scheduler.unmasked = {max(longest.begin, unmasked_.begin), min(longest.end, unmasked_.end)};
  }

  const uint16_t* rows_[kRows];
  Kind kinds_[kWindowTiles];
  Span keys_;      // the whole run of the split
  Span unmasked_;  // as the scheduler gave it
  int next_key_;
};

}  // namespace mla::gpu::hip
