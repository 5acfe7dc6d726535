// The length of a request's work items, and their fixed-size splits in batch-invariant mode.
//
// In that mode the plan must not decide where a sum is broken off. Each work item is divided into
// splits that depend on its request alone, every such split is a partial result of its own, and the
// plan only assigns them to workers.
#pragma once

#include "kernels/common/numeric/fast_math.hpp"
#include "kernels/common/scheduler/plan.hpp"

namespace mla {

// Estimates, from lengths alone, how many KV tiles `tokens` consecutive queries of a request need.
MLA_INLINE int estimate_tiles(const Problem& p, int request, QueryRange queries, int tokens) {
  if (queries.count == 0) return 0;
  if (p.queries.listing == Listing::kBlocks) return p.blocks.list_size;
  if (p.queries.sparse()) {
    // Where each query has a length of its own, the middle one stands for them all.
    const int token = queries.first_token + queries.count / 2;
    int tiles = 0;
    MLA_UNROLL
    for (const KeySource& source : p.sources)
      tiles += ceil_div(source.selection.length(request, token, p.faults), kTileKeys);
    return tiles;
  }
  if (p.prefix.pass == Pass::kPrefixes)
    return ceil_div(min(p.prefix.length(request, p.faults), kMaxKeys), kTileKeys);
  int keys = p.sources[0].pages.estimate_length(request) - p.keys_done(request);
  // A window may start anywhere in a tile.
  const int64_t window = int64_t{p.mask.before} + p.mask.ahead + tokens + kTileKeys;
  if (window < keys) keys = static_cast<int>(window);
  return ceil_div(max(keys, 0), kTileKeys);
}

// In batch-invariant mode: the partial rows reserved for each request, and the most requests in one
// launch.
inline constexpr int kRequestPartials = 4096;
inline constexpr int kLaunchRequests = 128;

struct FixedSplits {
  int count;
  int tiles;  // the estimated tiles of a work item; the last split takes whatever is left
  int rows;   // the query rows of the whole request

  MLA_INLINE static FixedSplits of(const Problem& p, int request, QueryRange queries) {
    return of(p, estimate_tiles(p, request, queries, queries.count), queries.count);
  }

  MLA_INLINE static FixedSplits of(const Problem& p, int tiles, int queries) {
    const int rows = max(queries * p.heads(), 1);
    // A request that runs alone waits for its longest split, while a full batch pays for each split
    // in proportion to its rows. So splits grow with the request, up to a length at which writing
    // them out is cheap.
    const int shortest = max(rows / kRowsPerTile, 2);
    const int cheap = rows <= kRowsPerTile
                          ? kFewRowsTiles
                          : clamp(tiles / kManyRowsTiles, int{kManyRowsTiles}, int{kMaxSplitTiles});
    const int length = max(min((tiles - kShortRequest) / kGrowth, cheap), shortest);
    const int wanted = rough_quotient(tiles + length / 2, length);
    return {max(min(wanted, rough_quotient(kRequestPartials, rows)), 1), tiles, rows};
  }

  // The length of a split in 1/kTileParts of a tile, so that the splits differ by one tile at most.
  MLA_INLINE int length() const { return rough_quotient(tiles * kTileParts, count); }

  MLA_INLINE int first_tile(int fixed_split) const {
    return fixed_split < count ? fixed_split * length() / kTileParts : kMaxTiles;
  }

  // Returns the index of a split's row among the partial results. `row` counts as RowBlock::place
  // does.
  MLA_INLINE int partial_row(const Schedule& s, int request, int fixed_split, int row) const {
    return (request - s.first_request) * kRequestPartials + fixed_split * rows + row;
  }

 private:
  // a / b, much faster than an integer division on a GPU. It is exact up to 2^20, and deterministic
  // beyond that.
  MLA_INLINE static int rough_quotient(int a, int b) {
    return static_cast<int>((static_cast<float>(a) + 0.5F) *
                            fast_reciprocal(static_cast<float>(b)));
  }

  // Writing this many rows moves about a quarter of a KV tile's bytes.
  static constexpr int kRowsPerTile = 16;
  static constexpr int kShortRequest = 16;
  static constexpr int kGrowth = 4;
  static constexpr int kFewRowsTiles = 8;
  static constexpr int kManyRowsTiles = 12;
  static constexpr int kMaxSplitTiles = 16;
};

}  // namespace mla
