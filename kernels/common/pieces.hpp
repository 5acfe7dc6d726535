// How long a request's units are, and how batch-invariant mode divides them.
//
// There a plan cannot say where a sum is broken off. Each unit is divided into pieces by its
// request alone, every piece is a partial result of its own, and a plan only deals the pieces out.
#pragma once

#include <cmath>

#include "kernels/common/plan.hpp"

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
    return ceil_div(lesser(p.prefix.length(request, p.faults), kMaxKeys), kTileKeys);
  int keys = p.sources[0].pages.estimate_length(request) - p.keys_done(request);
  // A window may start anywhere in a tile.
  const int64_t window = int64_t{p.mask.before} + p.mask.ahead + tokens + kTileKeys;
  if (window < keys) keys = static_cast<int>(window);
  return ceil_div(greater(keys, 0), kTileKeys);
}

// The partial rows that each request has to itself, and the requests that one launch takes.
inline constexpr int kRequestPartials = 4096;
inline constexpr int kLaunchRequests = 128;

struct Pieces {
  int count;
  int tiles;  // in each but the last, which takes the rest
  int rows;   // of the whole request

  MLA_INLINE static Pieces of(const Problem& p, int request, QueryRange queries) {
    const int tiles = estimate_tiles(p, request, queries, queries.count);
    const int rows = greater(queries.count * p.heads(), 1);
    // A request alone waits for its longest piece, and a full batch pays for each piece in
    // proportion to its rows. The square root balances the two.
    const int weight = clamp(rows, kLeastRows, kMostRows);
    const float balanced =
        sqrtf(static_cast<float>(tiles * weight) / (rows < kMostRows ? kBalance : 4 * kBalance));
    const float best = fmaxf(fminf(balanced, static_cast<float>(weight) / 2),
                             fmaxf(static_cast<float>(rows) / kLeastRows, 2));
    const auto wanted = static_cast<int>(static_cast<float>(tiles) / best + 0.5F);
    const int length = ceil_div(tiles, greater(lesser(wanted, kRequestPartials / rows), 1));
    return {tiles > 0 ? ceil_div(tiles, length) : 1, length, rows};
  }

  MLA_INLINE int first_tile(int piece) const { return piece < count ? piece * tiles : kMaxTiles; }

  // `row` counts through KV heads, then the request's tokens, then heads.
  MLA_INLINE int partial_row(const Schedule& s, int request, int piece, int row) const {
    return (request - s.first_request) * kRequestPartials + piece * rows + row;
  }

 private:
  static constexpr int kLeastRows = 16;
  static constexpr int kMostRows = 64;
  static constexpr float kBalance = 32;
};

}  // namespace mla
