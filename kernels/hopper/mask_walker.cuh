// A bias in the Hopper kernels for 16-bit caches. One that is fp16 and shared by the heads is taken
// as a mask: see gpu/fp16_mask.hpp. With any other, every tile is mixed.
#pragma once

#include "kernels/common/scheduler/split.hpp"
#include "kernels/gpu/fp16_mask.hpp"
#include "kernels/gpu/sm90/ptx.cuh"
#include "kernels/gpu/sm90/tile.hpp"

namespace mla::gpu::hopper {

// Which of a tile's keys and a block's rows the mask covers. It fits the spare word of a TileLabel.
struct alignas(4) MaskExtent {
  uint8_t keys;
  uint8_t tokens;
  uint8_t first_rows;  // the block's rows that belong to its first token
};

MLA_DEVICE int bias_value_bytes(const Problem& p) {
  return p.bias.code == Code::kFloat ? int{sizeof(float)} : kValueBytes;
}

MLA_DEVICE float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

struct MaskRow {
  const char* values;
  int count;  // later keys get nothing added

  // Returns the bits of a key's value.
  template <class Word = uint16_t>
  MLA_DEVICE Word read(int key) const {
    return key < count ? load_global(reinterpret_cast<const Word*>(values) + key) : Word{0};
  }
};

// The mask of a block's rows in one tile.
struct MaskTile {
  const char* values;  // of the block's first row, from the tile's first key
  MaskExtent extent;

  MLA_DEVICE const char* of_token(const Problem& p, int token) const {
    return values + token * p.bias.values.token_stride;
  }

  // Returns the mask of a row of the block, from a key of the tile on.
  MLA_DEVICE MaskRow row(const Problem& p, int index, int first_key) const {
    const Divisor& heads = p.queries.heads_per_kv;
    const int later = index - extent.first_rows;
    const int token = later < 0 ? 0 : 1 + heads.quotient(later);
    return {of_token(p, token) + (index - token * heads.value()) * p.bias.values.head_stride +
                first_key * bias_value_bytes(p),
            token < int{extent.tokens} ? extent.keys - first_key : 0};
  }

  // Brings a row into L1, which a prefetch instruction would not, by copying a word of each sector
  // to `scratch` in smem. Two lanes that are half a warp apart share the row.
  MLA_DEVICE void touch(const Problem& p, int index, uint32_t scratch) const {
    constexpr int kWordBytes = 4;
    MaskRow own = row(p, index, unhoisted_lane_index() / kWarpRows * (kTileKeys / 2));
    own.values += -reinterpret_cast<uintptr_t>(own.values) % kWordBytes;
    MLA_NO_UNROLL
    for (int key = 0; key < min(own.count - 2, kTileKeys / 2); key += kChunkValues)
      cp_async_bytes<kWordBytes>(scratch, own.values + key * bias_value_bytes(p));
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
    tile_ = {p.bias.values.row(first) + int64_t{col} * bias_value_bytes(p),
             {0, static_cast<uint8_t>(covered), static_cast<uint8_t>(first_rows)}};
    cols_ = p.bias.kv_len - col;
    is_readable_ = has_fp16_mask(p) && p.bias.values.head_stride == 0 && is_mask_aligned(p, col) &&
                   col >= 0 && covered == tokens;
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
      const auto* values = reinterpret_cast<const uint16_t*>(tile_.of_token(p, half / 2)) + col;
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

  MLA_DEVICE void advance(const Problem& p) {
    tile_.values += kTileKeys * bias_value_bytes(p);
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
