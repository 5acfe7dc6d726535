// The plan: how a batch's work is divided between workers.
//
// A unit is one request's keys against one group of its query rows. Units are ordered by request,
// then group, and each is a run of key tiles. A plan is a sorted list of cuts in that order, and
// worker w does everything from cut w to cut w + 1.
// In batch-invariant mode, a unit is a run of pieces instead: see pieces.hpp.
//
// A cut says where to stop, never how long anything is: extents always come from the call's own
// lengths. So every sorted list divides every batch correctly, and a stale plan is merely slow.
#pragma once

#include "kernels/common/attention/problem.hpp"

namespace mla {

inline constexpr int kTileKeys = 64;
static_assert(2 * (kMaxTopk + kTileKeys) <= kMaxKeys, "a unit can hold two lists");
inline constexpr int kMaxTiles = kMaxKeys / kTileKeys;
inline constexpr int kTileParts = 64;  // a fraction of a tile counts these

// A plan always has this many cuts. Those past the planner's own workers mark the end of the
// batch, so a kernel with more workers can use it too.
inline constexpr int kPlanBoundaries = 1024;

struct alignas(16) SplitBoundary {
  int32_t request;
  int32_t group;  // counts through KV heads, then matrices, then their row groups
  int32_t tile;
  int32_t padding = 0;

  MLA_INLINE bool same_work_item(const SplitBoundary& other) const {
    return request == other.request && group == other.group;
  }
  // Whether this lies inside the other's unit, rather than elsewhere or at its start.
  MLA_INLINE bool splits_work_item_of(const SplitBoundary& other) const {
    return tile > 0 && same_work_item(other);
  }
  MLA_INLINE bool before(const SplitBoundary& other) const {
    // With no branch. No field is negative.
    const auto work_item = [](const SplitBoundary& boundary) {
      return int64_t{boundary.request} << 32 | boundary.group;
    };
    return work_item(*this) < work_item(other) + (tile < other.tile ? 1 : 0);
  }
};

// How one launch is laid over the chip. A worker is a gang of blocks that read the same keys at
// the same time, each for its own rows, so that memory delivers those keys once.
struct Schedule {
  int workers = 0;
  int blocks_per_worker = 0;
  int block_rows = 0;
  Divisor group_rows;      // gang * block_rows
  Divisor matrix_groups;   // the row groups of a matrix, if the call has lists
  int work_item_cost = 0;  // of starting and finishing a unit, in tiles
  int spare_workers = 0;   // see Tiling::spare_blocks
  SplitBoundary* boundaries = nullptr;
  int first_request = 0;  // these requests are the launch's
  int end_request = 0;
  bool is_plain = false;   // see Problem::as_plain
  bool is_simple = false;  // and as_simple

  // Results of units that were cut, as `slot_rows` rows in each of 2 * workers slots. Pieces have
  // a layout of their own.
  int slot_rows = 0;
  char* partials = nullptr;      // normalized and with their LSE, in the kernel's own form
  float* partial_max = nullptr;  // base 2; kept only if the call wants max logits
  char* scratch = nullptr;       // Tiling::scratch_bytes for each block

  template <class Row>
  MLA_INLINE Row* partial(int row) const {
    return reinterpret_cast<Row*>(partials) + row;
  }

  // For one KV head.
  MLA_INLINE int row_groups(const Problem& p, QueryRange queries) const {
    return group_rows.quotient(p.queries.rows(queries) + group_rows.value() - 1) *
           p.queries.matrices(queries);
  }

  MLA_INLINE int groups(const Problem& p, QueryRange queries) const {
    return row_groups(p, queries) * p.kv_heads.value();
  }

  // Which of a request's `count` queries a sparse call takes in its `turn`th place. They are dealt
  // out like cards, so that workers get short and long lists alike, and at any moment serve
  // neighbouring queries, whose keys overlap in L2.
  MLA_INLINE int query_in_turn(int turn, int count) const {
    if (count <= workers) return turn;
    const int lowest = count / workers;
    const int long_workers = count - lowest * workers;
    const bool is_long = turn < long_workers * (lowest + 1);
    const int worker = is_long ? turn / (lowest + 1) : (turn - long_workers) / lowest;
    return (turn - worker * lowest - min(worker, long_workers)) * workers + worker;
  }

  MLA_INLINE SplitBoundary last_boundary() const { return {end_request, 0, 0}; }

  // Cut `index`, brought into range whatever the plan holds.
  // It is read whether it is needed or not, so that the reads of several cuts overlap.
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
