// Choosing the cuts of a plan that is not batch-invariant. The sums over requests are left to each
// back end.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"

namespace mla {

// What a unit costs: one for every `chunk` tiles, and `overhead` for being a unit.
struct Pricing {
  int chunk;
  int overhead;
};

// Of some requests.
struct alignas(16) Cost {
  int64_t total = 0;
  int max_cost = 0;  // of their units

  MLA_INLINE void add(const Cost& other) {
    total += other.total;
    max_cost = max(max_cost, other.max_cost);
  }
};

class RequestCost {
 public:
  MLA_INLINE RequestCost(const Problem& p, const Schedule& s, Pricing pricing, int request) {
    const QueryRange queries = p.queries_of(request);
    groups_ = max(s.groups(p, queries), 1);
    const int tokens = p.queries.heads_per_kv.quotient(s.group_rows.value());
    tiles_ = estimate_tiles(p, request, queries, min(tokens, queries.count));
    // A worker with several units of a causal prompt gets early and late ones alike.
    if (groups_ > s.workers && p.mask.ahead == 1 && p.queries.listing == Listing::kNone)
      tiles_ = max(tiles_ - queries.count / (2 * kTileKeys),
                   p.mask.before < kMaxKeys ? tiles_ : tiles_ / 2);
    tiles_ = max(tiles_, 1);
    chunks_ = pricing.chunk == 1 ? tiles_ : ceil_div(tiles_, pricing.chunk);
    item_cost_ = chunks_ + pricing.overhead;
  }

  MLA_INLINE int64_t total() const { return int64_t{groups_} * item_cost_; }

  MLA_INLINE Cost cost() const { return {total(), item_cost_}; }

  // The cut that leaves `cost` of this request behind it. A unit's overhead comes first.
  MLA_INLINE SplitBoundary boundary(int request, int64_t cost) const {
    const int64_t group = cost < item_cost_ ? 0 : cost / item_cost_;
    const auto within = static_cast<int>(cost - group * item_cost_);
    const int chunk = max(within - (item_cost_ - chunks_), 0);
    // A unit has at most a chunk a worker, unless they are single tiles, so nothing overflows.
    const int tile = chunk * (tiles_ / chunks_) + chunk * (tiles_ % chunks_) / chunks_;
    return {request, static_cast<int>(group), tile};
  }

 private:
  int groups_;
  int tiles_;
  int chunks_;
  int item_cost_;
};

// Deals the batch's cost to the workers.
//
// Even shares always balance, but most workers then finish one unit and start another. If the batch
// is small enough to give each worker a piece of just one unit, no larger than a share, that is
// faster. So is cutting nothing, if whole units come out nearly even.
class Shares {
 public:
  // `total_cost` sums RequestCost over the batch. Its last call is for the pricing chosen.
  template <class TotalCost>
  MLA_INLINE Shares(const Problem& p, const Schedule& s, TotalCost total_cost)
      : pricing_{1, s.work_item_cost} {
    // One call in a loop, since a planner's time goes into fetching its code.
    int64_t total = 0;
    Search search;
    for (Pricing trial = pricing_;;) {
      const Cost cost = total_cost(trial);
      const bool fits = cost.total <= search.max_chunks;
      if (fits) {
        pricing_ = trial;
        total = cost.total;
      }
      if (const int chunk = search.next_chunk(p, s, cost, fits); chunk > 0) {
        trial = {chunk, 0};
      } else if (fits) {
        break;
      } else {
        trial = pricing_;
      }
    }
    count_ = static_cast<int>(max<int64_t>(min<int64_t>(s.workers, total), 1));
    // No more workers than keep the longest share as it is, so that they all finish together.
    if (pricing_.overhead == 0 && total > count_)
      count_ = ceil_div(static_cast<int>(total), ceil_div(static_cast<int>(total), count_));
    whole_ = total / count_;
    spare_ = static_cast<int>(total - whole_ * count_);
  }

  MLA_INLINE Pricing pricing() const { return pricing_; }

  // Workers that get any work.
  MLA_INLINE int count() const { return count_; }

  // The cost before cut `index`, which is at most count().
  MLA_INLINE int64_t start(int index) const { return whole_ * index + spare_ * index / count_; }

 private:
  // Names the chunks that are worth trying, the better ones later.
  struct Search {
    static constexpr int kSplitCost = 2;         // in overheads: one more segment, and a merge
    static constexpr int kMaxWholeItems = 2048;  // with more, a cut matters little

    enum class Step { kEven, kWhole, kOneEach } step = Step::kEven;
    int64_t max_chunks = INT64_MAX;  // that the latest try may come to
    int chunk = 0;                   // the next to try for one each, if not below `lowest`
    int lowest = 1;

    // Takes the result of the latest try. Returns 0 if there is nothing more.
    MLA_INLINE int next_chunk(const Problem& p, const Schedule& s, Cost cost, bool fits) {
      if (step == Step::kEven) {
        const bool is_uniform = p.queries.offsets == nullptr && p.prefix.pass != Pass::kPrefixes;
        const int64_t work_items =
            int64_t{p.batch} * (is_uniform ? s.groups(p, {0, p.queries.q_len}) : 1);
        const auto share =
            static_cast<int>(min<int64_t>(ceil_div<int64_t>(cost.total, s.workers), kMaxTiles));
        // Only the overheads can be saved, which bounds the search.
        chunk = work_items <= s.workers ? share : 0;
        lowest = max(share - s.work_item_cost, 1);
        const auto counted = static_cast<int>(clamp<int64_t>(work_items, 1, kMaxWholeItems));
        const int each = ceil_div(counted, s.workers);
        const int busy = max(ceil_div(counted, each), s.workers - s.spare_workers);
        const int longest =
            (share + share * (s.workers - busy) / busy + kSplitCost * s.work_item_cost) / each;
        if (work_items <= kMaxWholeItems && cost.max_cost <= longest) {
          step = Step::kWhole;
          max_chunks = work_items;
          return longest - s.work_item_cost;
        }
      } else if (fits == (step == Step::kWhole)) {
        chunk = 0;
      }
      step = Step::kOneEach;
      max_chunks = chunk >= lowest ? s.workers : INT64_MAX;
      return chunk >= lowest ? chunk-- : 0;
    }
  };

  Pricing pricing_;
  int count_;
  int64_t whole_;
  int spare_;
};

// A call with a shared prefix follows a second list of cuts in its first pass. A call with none
// writes that too, so that its plan serves both.
MLA_INLINE void store_boundary(const Problem& p, const Schedule& s, int index,
                               const SplitBoundary& boundary) {
  s.boundaries[index] = boundary;
  if (p.prefix.pass == Pass::kOnly) s.boundaries[kPlanBoundaries + index] = boundary;
}

// Walks forward through the requests to the ones that given cuts fall in.
struct BoundaryFinder {
  int request;
  int64_t cost_before;

  MLA_INLINE SplitBoundary advance_to(const Problem& p, const Schedule& s, const Shares& shares,
                                      int index) {
    for (; index < shares.count() && request < s.end_request; ++request) {
      const RequestCost here(p, s, shares.pricing(), request);
      const int64_t within = shares.start(index) - cost_before;
      if (within < here.total()) return here.boundary(request, within);
      cost_before += here.total();
    }
    return s.last_boundary();
  }
};

}  // namespace mla
