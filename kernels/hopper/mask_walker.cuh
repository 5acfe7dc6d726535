// An fp16 mask that all heads share, in the Hopper kernels for 16-bit caches: see
// gpu/fp16_mask.hpp.
#pragma once

#include "kernels/common/scheduler/split.hpp"
#include "kernels/gpu/fp16_mask.hpp"
#include "kernels/gpu/sm90/ptx.cuh"

namespace mla::gpu::hopper {

// Which of a tile's keys and a block's rows the mask covers. It fits the spare word of a TileLabel.
struct alignas(4) MaskExtent {
  uint8_t keys;
  uint8_t tokens;
  uint8_t first_rows;  // the block's rows that belong to its first token
};

struct MaskRow {
  const uint16_t* values;
  int count;  // later keys get nothing added

  MLA_DEVICE float add(const Problem& p, float score, int key) const {
    return add_mask(p, score, key < count ? load_global(values + key) : 0);
  }
};

// The mask of a block's rows in one tile.
struct MaskTile {
  const uint16_t* values;  // of the block's first token, from the tile's first key
  MaskExtent extent;

  MLA_DEVICE const uint16_t* of_token(const Problem& p, int token) const {
    return values + token * (p.bias.values.token_stride / kValueBytes);
  }

  // Returns the mask of a row of the block, from a key of the tile on.
  MLA_DEVICE MaskRow row(const Problem& p, int index, int first_key) const {
    const int later = index - extent.first_rows;
    const int token = later < 0 ? 0 : 1 + p.queries.heads_per_kv.quotient(later);
    return {of_token(p, token) + first_key,
            token < int{extent.tokens} ? extent.keys - first_key : 0};
  }
};

// Follows the mask through a split's tiles. Each warp of a producer reads it for itself, with a
// tile for each lane.
class MaskWalker {
 public:
  MLA_DEVICE MaskWalker(const Problem& p, const Split& split) {
    const KeyRun& run = split.runs[0];
    const RowIndex first = split.bias_row(p, 0);
    const int tokens = split.bias_row(p, split.block.rows).token - first.token + 1;
    const int col = run.begin - split.visibility.keys.begin;
    const Divisor heads = p.queries.heads_per_kv;
    const int covered = clamp(p.bias.q_len - first.token, 0, tokens);
    const int first_rows = min(heads.value() - heads.remainder(split.block.first_row), +kTileKeys);
    tile_ = {reinterpret_cast<const uint16_t*>(p.bias.values.row(first)) + col,
             {0, static_cast<uint8_t>(covered), static_cast<uint8_t>(first_rows)}};
    cols_ = p.bias.kv_len - col;
    is_readable_ = is_mask_aligned(p, col) && col >= 0 && covered == tokens;
    if (!run.empty() && (covered < tokens || cols_ < run.end - run.begin))
      p.faults.raise(Fault::kExtent);
  }

  // Must be called first for each tile. `keys` is how many the split has from this tile on.
  MLA_DEVICE void look(const Problem& p, int keys) {
    tile_.extent.keys = static_cast<uint8_t>(clamp(cols_, 0, +kTileKeys));
    if (place_ != 0) return;
    const int col = lane_index() * kTileKeys;
    // A last tile that is not full reads its last chunk again.
    const int last = min(keys - col - 1, kTileKeys - 1) & -kChunkValues;
    MaskSummary own(is_readable_ && last >= 0 && col + last + kChunkValues <= cols_);
    MLA_NO_UNROLL
    for (int half = 0; half < 2 * tile_.extent.tokens && !own.is_mixed(); ++half) {
      const uint16_t* values = tile_.of_token(p, half / 2) + col;
      MLA_UNROLL
      for (int i = 0; i < kTileKeys / 2; i += kChunkValues)
        own.read(values + min(half % 2 * (kTileKeys / 2) + i, last));
    }
    hidden_ = __ballot_sync(kAllLanes, own.is_hidden());
    mixed_ = __ballot_sync(kAllLanes, own.is_mixed());
  }

  MLA_DEVICE bool is_hidden() const { return (hidden_ >> place_ & 1U) != 0; }
  MLA_DEVICE bool is_mixed() const { return (mixed_ >> place_ & 1U) != 0; }
  MLA_DEVICE const MaskTile& tile() const { return tile_; }

  MLA_DEVICE void advance() {
    tile_.values += kTileKeys;
    cols_ -= kTileKeys;
    place_ = (place_ + 1) % kWarpLanes;
  }

 private:
  MaskTile tile_;
  int cols_;  // the keys that the mask has from this tile on
  bool is_readable_;
  int place_ = 0;
  uint32_t hidden_ = 0;
  uint32_t mixed_ = 0;
};

}  // namespace mla::gpu::hopper
