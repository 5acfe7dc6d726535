// How long a request's units are, and how batch-invariant mode divides them.
//
// There a plan cannot say where a sum is broken off. Each unit is divided into pieces by its
// request alone, every piece is a partial result of its own, and a plan only deals the pieces out.
#pragma once

#include "kernels/common/numeric/fast_math.hpp"
#include "kernels/common/scheduler/plan.hpp"

namespace mla {

// The tiles that `tokens` consecutive queries of a request need, judging by lengths alone.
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

// The partial rows that each request has to itself, and the requests that one launch takes.
inline constexpr int kRequestPartials = 4096;
inline constexpr int kLaunchRequests = 128;

struct FixedSplits {
  int count;
  int tiles;  // in all, by the estimate. The last piece takes whatever is left
  int rows;   // of the whole request

  MLA_INLINE static FixedSplits of(const Problem& p, int request, QueryRange queries) {
    return of(p, estimate_tiles(p, request, queries, queries.count), queries.count);
  }

  MLA_INLINE static FixedSplits of(const Problem& p, int tiles, int queries) {
    const int rows = max(queries * p.heads(), 1);
    // A request alone waits for its longest piece, and a full batch pays for each piece in
    // proportion to its rows. So pieces grow with the request, up to a length that is cheap.
    const int shortest = max(rows / kRowsPerTile, 2);
    const int cheap = rows <= kRowsPerTile
                          ? kFewRowsTiles
                          : clamp(tiles / kManyRowsTiles, int{kManyRowsTiles}, int{kMaxTiles});
    const int length = max(min((tiles - kShortRequest) / kGrowth, cheap), shortest);
    const int wanted = rough_quotient(tiles + length / 2, length);
    return {max(min(wanted, rough_quotient(kRequestPartials, rows)), 1), tiles, rows};
  }

  // In kTileParts, so that the pieces differ by a tile at most.
  MLA_INLINE int length() const { return rough_quotient(tiles * kTileParts, count); }

  MLA_INLINE int first_tile(int fixed_split) const {
    return fixed_split < count ? fixed_split * length() / kTileParts : kMaxTiles;
  }

  // `row` counts as RowBlock::place does.
  MLA_INLINE int partial_row(const Schedule& s, int request, int fixed_split, int row) const {
    return (request - s.first_request) * kRequestPartials + fixed_split * rows + row;
  }

 private:
  // Much sooner than a division on a GPU. Exact up to 2^20, and the same each time beyond that.
  MLA_INLINE static int rough_quotient(int a, int b) {
    return static_cast<int>((static_cast<float>(a) + 0.5F) *
                            fast_reciprocal(static_cast<float>(b)));
  }

  static constexpr int kRowsPerTile = 16;  // writing these out is about a quarter of a tile's bytes
  static constexpr int kShortRequest = 16;
  static constexpr int kGrowth = 4;
  static constexpr int kFewRowsTiles = 8;
  static constexpr int kManyRowsTiles = 12;
  static constexpr int kMaxTiles = 16;
};

}  // namespace mla
