// What the host can tell of a call's size without the lengths on the device, and the blocks that
// suit it.
#pragma once

#include "kernels/common/plan.hpp"

namespace mla::hopper {

inline constexpr int kMostGang = 16;

// In a block.
inline constexpr int kMostRows = 64;
inline constexpr int kNarrowRows = 16;

// Of any unit. 0 if that is unknown, or must have no say.
inline int most_tiles(const Problem& p) {
  if (p.invariant || p.prefix.pass != Pass::kOnly) return 0;
  if (p.queries.sparse())
    return ceil_div(p.sources[0].selection.topk + p.sources[1].selection.topk, kTileKeys);
  const PagedKeys& pages = p.sources[0].pages;
  const int64_t keys = int64_t{pages.table_len} * pages.page_size.value();
  return ceil_div(static_cast<int>(lesser<int64_t>(keys, kMaxKeys)), kTileKeys);
}

// That the whole batch has, at `rows` each. At least 1.
inline int64_t count_row_blocks(const Problem& p, int rows) {
  const int64_t matrices = p.queries.sparse() ? p.queries.tokens : p.batch;
  return greater<int64_t>(matrices * p.kv_heads.value() * ceil_div(p.typical_rows(), rows), 1);
}

// For 16-bit caches. A block takes about as long over a tile with 16 rows as with 64, but writes
// and merges them sooner. So a call that is known to leave SMs idle spreads its rows over those.
inline int choose_rows(const Problem& p, int blocks) {
  // Costs, in the time that writing out a row takes.
  constexpr int kTileCost = 56;
  constexpr int kMeetingCost = 80;
  constexpr int kNarrowSaving = 48;
  // One kernel takes both passes of a shared prefix, and the first has many rows.
  if (p.invariant || p.prefix.groups > 0) return kMostRows;
  if (p.typical_rows() <= kNarrowRows) return kNarrowRows;
  const int tiles = most_tiles(p);
  int best = kMostRows;
  int64_t least = INT64_MAX;
  for (int rows = kMostRows; rows >= kNarrowRows && tiles > 0; rows /= 2) {
    const int64_t parts = blocks / count_row_blocks(p, rows);
    if (parts == 0) break;
    const int written = lesser(rows, p.max_rows());
    const int64_t cost =
        written - (rows == kNarrowRows ? kNarrowSaving : 0) +
        lesser(int64_t{tiles} * kTileCost,
               ceil_div<int64_t>(tiles, parts) * kTileCost + kMeetingCost + written);
    if (cost < least) best = rows;
    least = lesser(least, cost);
  }
  return best;
}

}  // namespace mla::hopper
