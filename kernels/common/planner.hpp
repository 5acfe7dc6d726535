// Choosing the cuts of a plan. The sums over requests are left to each back end.
#pragma once

#include "kernels/common/plan.hpp"

namespace mla {

// What a unit costs: one for every `chunk` tiles, and `overhead` for being a unit.
struct Pricing {
  int chunk;
  int overhead;
};

class RequestCost {
 public:
  MLA_INLINE RequestCost(const Problem& p, const Schedule& s, Pricing pricing, int request)
      : RequestCost(p, s, pricing, request, p.queries.of(request, p.faults)) {}

  MLA_INLINE int64_t total() const { return int64_t{groups_} * unit_; }

  // The cut that leaves `cost` of this request behind it. A unit's overhead comes first.
  MLA_INLINE Cut cut(int request, int64_t cost) const {
    const int64_t group = cost < unit_ ? 0 : cost / unit_;
    const int chunk = greater(static_cast<int>(cost - group * unit_) - (unit_ - chunks_), 0);
    // A unit has at most a chunk a worker, unless they are single tiles, so nothing overflows.
    const int tile = chunk * (tiles_ / chunks_) + chunk * (tiles_ % chunks_) / chunks_;
    return {request, static_cast<int>(group), tile, 0};
  }

 private:
  MLA_INLINE RequestCost(const Problem& p, const Schedule& s, Pricing pricing, int request,
                         QueryRange queries)
      : groups_(greater(s.groups(p, queries), 1)),
        tiles_(greater(
            p.queries.sparse ? listed_tiles(p, request, queries) : paged_tiles(p, request), 1)),
        chunks_(pricing.chunk == 1 ? tiles_ : ceil_div(tiles_, pricing.chunk)),
        unit_(chunks_ + pricing.overhead) {}

  // A wild length should not take the workers from the other requests.
  MLA_INLINE static int paged_tiles(const Problem& p, int request) {
    const PagedKeys& keys = p.sources[0].pages;
    const int64_t capacity = int64_t{keys.table_len} * keys.page_size.value();
    const int most =
        capacity == 0 ? kMaxKeys : static_cast<int>(lesser<int64_t>(capacity, kMaxKeys));
    return ceil_div(clamp(keys.lengths[request], 0, most), kTileKeys);
  }

  // Where each query has a length of its own, the middle one stands for them all.
  MLA_INLINE static int listed_tiles(const Problem& p, int request, QueryRange queries) {
    if (queries.count == 0) return 0;
    const int token = queries.first_token + queries.count / 2;
    int tiles = 0;
    MLA_UNROLL
    for (const KeySource& source : p.sources)
      tiles += ceil_div(source.selection.length(request, token, p.faults), kTileKeys);
    return tiles;
  }

  int groups_;
  int tiles_;
  int chunks_;
  int unit_;
};

// Deals the batch's cost to the workers.
//
// Even shares always balance, but most workers then finish one unit and start another. If the batch
// is small enough to give each worker a piece of just one unit, no larger than a share, that is
// faster.
class Shares {
 public:
  // `total_cost` sums RequestCost over the batch. Its last call is for the pricing chosen.
  template <class TotalCost>
  MLA_INLINE Shares(const Problem& p, const Schedule& s, TotalCost total_cost)
      : pricing_{1, s.unit_cost} {
    int64_t total = total_cost(pricing_);
    if (p.batch <= s.workers) {
      auto chunk =
          static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(total, s.workers), kMaxTiles));
      // Only the overheads can be saved, which bounds the search.
      for (int tries = 0; tries <= s.unit_cost && chunk > 0; ++tries, --chunk) {
        if (total_cost(Pricing{chunk, 0}) > s.workers) break;
        pricing_ = {chunk, 0};
      }
      total = total_cost(pricing_);
    }
    count_ = static_cast<int>(greater<int64_t>(lesser<int64_t>(s.workers, total), 1));
    whole_ = total / count_;
    spare_ = static_cast<int>(total - whole_ * count_);
  }

  MLA_INLINE Pricing pricing() const { return pricing_; }

  // Workers that get any work.
  MLA_INLINE int count() const { return count_; }

  // The cost before cut `index`, which is at most count().
  MLA_INLINE int64_t start(int index) const { return whole_ * index + spare_ * index / count_; }

 private:
  Pricing pricing_;
  int count_;
  int64_t whole_;
  int spare_;
};

// Walks forward through the requests to the ones that given cuts fall in.
struct CutFinder {
  int request;
  int64_t cost_before;

  MLA_INLINE Cut advance_to(const Problem& p, const Schedule& s, const Shares& shares, int index) {
    for (; index < shares.count() && request < p.batch; ++request) {
      const RequestCost here(p, s, shares.pricing(), request);
      const int64_t within = shares.start(index) - cost_before;
      if (within < here.total()) return here.cut(request, within);
      cost_before += here.total();
    }
    return {p.batch, 0, 0, 0};
  }
};

}  // namespace mla
