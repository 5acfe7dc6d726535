// The plan: how a batch's work is divided between workers (split-KV).
//
// A work item is one request's keys against one group of its query rows. Work items are ordered by
// request and then by group, and each is a run of KV tiles. A plan is a sorted list of split
// boundaries in that order, and worker w does everything from boundary w to boundary w + 1. In
// batch-invariant mode, boundaries count fixed-size splits instead of tiles: see fixed_splits.hpp.
//
// A boundary only says where to stop. Lengths always come from the call itself, so every sorted
// list divides every batch correctly, and a stale plan costs only balance. gpu/plan_notes.hpp says
// how a kernel can tell that its plan is stale.
#pragma once

#include "kernels/common/attention/problem.hpp"

namespace mla {

inline constexpr int kTileKeys = 64;
static_assert(2 * (kMaxTopk + kTileKeys) <= kMaxKeys, "a work item can hold two lists");
inline constexpr int kMaxTiles = kMaxKeys / kTileKeys;
inline constexpr int kTileParts = 64;  // the denominator of fixed-point tile counts

// A plan always has this many boundaries. Those beyond the planner's own workers mark the end of
// the batch, so a kernel with more workers can use the plan too.
inline constexpr int kPlanBoundaries = 1024;

struct alignas(16) SplitBoundary {
  int32_t request;
  int32_t group;  // the work item within the request, by KV head, then matrix, then row group
  int32_t tile;
  float note = 0;  // no part of the boundary: see gpu/plan_notes.hpp

  MLA_INLINE bool same_work_item(const SplitBoundary& other) const {
    return request == other.request && group == other.group;
  }
  // Whether this boundary lies in the same work item as `other`, and after that item's first tile.
  MLA_INLINE bool splits_work_item_of(const SplitBoundary& other) const {
    return tile > 0 && same_work_item(other);
  }
  MLA_INLINE bool before(const SplitBoundary& other) const {
    // This comparison has no branch. It relies on no field being negative.
    const auto work_item = [](const SplitBoundary& boundary) {
      return int64_t{boundary.request} << 32 | boundary.group;
    };
    return work_item(*this) < work_item(other) + (tile < other.tile ? 1 : 0);
  }
};

// Whether a call's plan has notes. The others' loads depend little on their lengths, or not on
// those alone.
MLA_INLINE bool has_plan_notes(const Problem& p) {
  return p.queries.listing == Listing::kNone && p.prefix.pass == Pass::kOnly && !p.invariant &&
         p.sources[0].pages.lengths != nullptr;
}

// How one launch is laid over the chip. A worker is a set of blocks that share KV: they read the
// same tiles at the same time, each for its own query rows, so that DRAM delivers those tiles once.
struct Schedule {
  int workers = 0;
  int blocks_per_worker = 0;
  int block_rows = 0;
  Divisor group_rows;      // blocks_per_worker * block_rows
  Divisor matrix_groups;   // the row groups in one query matrix, if the call has lists
  int work_item_cost = 0;  // the cost of a work item's prologue and epilogue, in tiles
  int spare_workers = 0;   // see Tiling::spare_blocks
  SplitBoundary* boundaries = nullptr;
  // Room in the workspace with which a kernel may replace a stale plan. It is null if the call has
  // just made its plan, or that has no notes.
  SplitBoundary* spare_boundaries = nullptr;
  int first_request = 0;  // the launch serves requests first_request to end_request
  int end_request = 0;
  bool is_plain = false;   // see Problem::as_plain
  bool is_simple = false;  // see Problem::as_simple
  // If it is set, the launch does nothing unless an earlier one has left a value other than 0
  // there.
  const int* is_wanted = nullptr;

  // The partial results of work items that were split. There are 2 * workers slots of `slot_rows`
  // rows each. FixedSplits::partial_row gives the layout in batch-invariant mode.
  int slot_rows = 0;
  char* partials = nullptr;  // normalized rows with their LSE, in a format of the kernel's choice
  // Each partial row's max logit in base 2, if the call wants max logits.
  float* partial_max = nullptr;
  char* scratch = nullptr;  // Tiling::scratch_bytes for each block

  template <class Row>
  MLA_INLINE Row* partial(int row) const {
    return reinterpret_cast<Row*>(partials) + row;
  }

  // The same where a value may be wide. A row then has a Row for each of its `panels`.
  template <class Row>
  MLA_INLINE Row* partial(int row, int panel, int panels) const {
    return partial<Row>(row * panels + panel);
  }

  // The number of work items that a request has for each KV head.
  MLA_INLINE int row_groups(const Problem& p, QueryRange queries) const {
    return group_rows.quotient(p.queries.rows(queries) + group_rows.value() - 1) *
           p.queries.matrices(queries);
  }

  MLA_INLINE int groups(const Problem& p, QueryRange queries) const {
    return row_groups(p, queries) * p.kv_heads.value();
  }

  // Returns which of a request's `count` queries a sparse call serves in place `turn`. The queries
  // go to the workers round-robin. Each worker then gets short and long lists alike, and at any
  // moment the workers serve neighbouring queries, whose keys overlap in L2.
  MLA_INLINE int query_in_turn(int turn, int count) const {
    if (count <= workers) return turn;
    const int lowest = count / workers;
    const int long_workers = count - lowest * workers;
    const bool is_long = turn < long_workers * (lowest + 1);
    const int worker = is_long ? turn / (lowest + 1) : (turn - long_workers) / lowest;
    return (turn - worker * lowest - min(worker, long_workers)) * workers + worker;
  }

  MLA_INLINE SplitBoundary last_boundary() const { return {end_request, 0, 0}; }

  // Returns boundary `index`, clamped to the batch whatever the plan holds. The plan is read
  // unconditionally, so that the loads of several boundaries overlap.
  MLA_INLINE SplitBoundary boundary(int index) const {
    return in_range(index, *stored_boundary(index));
  }

  MLA_INLINE const SplitBoundary* stored_boundary(int index) const {
    return boundaries + min(index, kPlanBoundaries - 1);
  }

  MLA_INLINE SplitBoundary in_range(int index, const SplitBoundary stored) const {
    const bool is_end = index >= workers || (index > 0 && stored.request >= end_request);
    const int kept = is_end || index == 0 ? 0 : INT32_MAX;
    return {is_end ? end_request : max(min(stored.request, kept), first_request),
            clamp(stored.group, 0, kept), clamp(stored.tile, 0, min(kept, kMaxTiles))};
  }
};

}  // namespace mla
