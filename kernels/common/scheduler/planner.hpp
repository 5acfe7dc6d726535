// Choosing the split boundaries of a plan that is not batch-invariant. Each back end supplies the
// sum over requests in its own way.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"

namespace mla {

// The cost model of a work item: 1 for every `chunk` tiles, plus `overhead`.
struct Pricing {
  int chunk;
  int overhead;
};

// The cost of a range of requests.
struct alignas(16) Cost {
  int64_t total = 0;
  int max_cost = 0;  // the cost of their most expensive work item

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
    // The work items of a causal prompt come in pairs of an early and a late row group, which are
    // each charged the mean length. boundary() then divides a pair by its true lengths.
    if (groups_ > s.workers && p.mask.ahead == 1 && p.mask.before == kMaxKeys &&
        p.queries.listing == Listing::kNone) [[unlikely]] {
      const int shortfall = min(max(queries.count - tokens, 0) / (2 * kTileKeys), tiles_ / 2);
      tiles_ -= shortfall;
      if (pricing.chunk == 1) pairs_ = {s.row_groups(p, queries), shortfall};
    }
    tiles_ = max(tiles_, 1);
    chunks_ = pricing.chunk == 1 ? tiles_ : ceil_div(tiles_, pricing.chunk);
    item_cost_ = chunks_ + pricing.overhead;
  }

  MLA_INLINE int64_t total() const { return int64_t{groups_} * item_cost_; }

  MLA_INLINE Cost cost() const { return {total(), item_cost_}; }

  // Returns the boundary that lies `cost` into this request. A work item's overhead comes before
  // its tiles.
  MLA_INLINE SplitBoundary boundary(int request, int64_t cost) const {
    const int64_t group = cost < item_cost_ ? 0 : cost / item_cost_;
    const auto within = static_cast<int>(cost - group * item_cost_);
    if (pairs_.row_groups > 1) [[unlikely]]
      return boundary_in_pair(request, static_cast<int>(group), within);
    const int chunk = max(within - (item_cost_ - chunks_), 0);
    // This cannot overflow: either a chunk is one tile, or a work item has no more chunks than
    // there are workers.
    const int tile = chunk * (tiles_ / chunks_) + chunk * (tiles_ % chunks_) / chunks_;
    return {request, static_cast<int>(group), tile};
  }

 private:
  // As boundary(), for the cost `within` into a causal prompt's work item `group`.
  MLA_INLINE SplitBoundary boundary_in_pair(int request, int group, int within) const {
    const int turn = group % pairs_.row_groups;
    const int overhead = item_cost_ - tiles_;
    // The two lengths of each later pair are closer to the mean, and an odd one out has the mean.
    const int last = pairs_.row_groups - 1;
    const auto shortfall =
        static_cast<int>(int64_t{pairs_.shortfall} * (last - turn / 2 * 2) / last);
    const int into_pair = within + turn % 2 * item_cost_;
    const int first_cost = item_cost_ - shortfall;
    const bool is_second = into_pair >= first_cost;
    return {request, group - turn % 2 + (is_second ? 1 : 0),
            max(into_pair - (is_second ? first_cost : 0) - overhead, 0)};
  }

  struct {
    int row_groups = 0;  // for each KV head; 0 if work items are not paired
    int shortfall = 0;   // the tiles by which the first work item is under the mean
  } pairs_;
  int groups_;
  int tiles_;
  int chunks_;
  int item_cost_;
};

// Divides the batch's cost between the workers.
//
// Even shares always balance, but most workers then finish one work item and start another. Two
// alternatives are faster where they apply: splitting nothing, if whole work items come out nearly
// even; and giving each worker a single split no larger than its share, if the batch is that small.
class Shares {
 public:
  // `total_cost` sums RequestCost over the batch for a given Pricing. It is last called with the
  // pricing that was chosen.
  template <class TotalCost>
  MLA_INLINE Shares(const Problem& p, const Schedule& s, TotalCost total_cost)
      : pricing_{1, s.work_item_cost} {
    // total_cost is called from one place, since the planner's time goes into fetching its
    // instructions.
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
    // Use the fewest workers that leave the longest share as it is, so that they all finish
    // together.
    if (pricing_.overhead == 0 && total > count_)
      count_ = ceil_div(static_cast<int>(total), ceil_div(static_cast<int>(total), count_));
    whole_ = total / count_;
    spare_ = static_cast<int>(total - whole_ * count_);
  }

  MLA_INLINE Pricing pricing() const { return pricing_; }

  // The number of workers that get any work.
  MLA_INLINE int count() const { return count_; }

  // Returns the cost that precedes boundary `index`, which is at most count().
  MLA_INLINE int64_t start(int index) const { return whole_ * index + spare_ * index / count_; }

 private:
  // Proposes the chunk sizes that are worth trying. Of those that fit, the last is the best.
  struct Search {
    // The cost of a split, in overheads: one more epilogue, and a combine.
    static constexpr int kSplitCost = 2;
    static constexpr int kMaxWholeItems = 2048;  // with more work items, one split matters little

    enum class Step { kEven, kWhole, kOneEach } step = Step::kEven;
    int64_t max_chunks = INT64_MAX;  // the latest try fits if its total is at most this
    int chunk = 0;  // the next size for Step::kOneEach, unless it is below `lowest`
    int lowest = 1;

    // Takes the result of the latest try. Returns the next chunk size to try, or 0 to stop.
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

// Stores a boundary. A call with a shared prefix uses a second list of boundaries in its first
// pass. A call without one fills that list too, so that its plan serves both kinds of call.
MLA_INLINE void store_boundary(const Problem& p, const Schedule& s, int index,
                               const SplitBoundary& boundary) {
  s.boundaries[index] = boundary;
  if (p.prefix.pass == Pass::kOnly) s.boundaries[kPlanBoundaries + index] = boundary;
}

// Finds the requests in which successive boundaries fall, by a forward scan.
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
