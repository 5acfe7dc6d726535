// The plan: how a batch's work is divided between workers.
//
// A unit is one request's keys against one group of its query rows. Units are ordered by request,
// then group, and each is a run of key tiles. A plan is a sorted list of cuts in that order, and
// worker w does everything from cut w to cut w + 1.
//
// A cut says where to stop, never how long anything is: extents always come from the call's own
// lengths. So every sorted list divides every batch correctly, and a stale plan is merely slow.
#pragma once

#include "kernels/common/problem.hpp"

namespace mla {

inline constexpr int kTileKeys = 64;
inline constexpr int kMaxTiles = kMaxKeys / kTileKeys;

// A plan always has this many cuts. Those past the planner's own workers mark the end of the
// batch, so a kernel with more workers can use it too.
inline constexpr int kPlanCuts = 1024;

struct alignas(16) Cut {
  int32_t request;
  int32_t group;  // row group * kv_heads + KV head
  int32_t tile;
  int32_t unused;

  MLA_INLINE bool same_unit(const Cut& other) const {
    return request == other.request && group == other.group;
  }
  MLA_INLINE bool before(const Cut& other) const {
    if (request != other.request) return request < other.request;
    return group != other.group ? group < other.group : tile < other.tile;
  }
};

// How one launch is laid over the chip. A worker is a gang of blocks that read the same keys at
// the same time, each for its own rows, so that memory delivers those keys once.
struct Schedule {
  int workers = 0;
  int gang = 0;
  int block_rows = 0;
  Divisor group_rows;  // gang * block_rows
  int unit_cost = 0;   // of starting and finishing a unit, in tiles
  Cut* cuts = nullptr;

  // Results of units that were cut, as `slot_rows` rows in each of 2 * workers slots.
  int slot_rows = 0;
  int partial_width = 0;         // floats in a row of partial_out
  float* partial_out = nullptr;  // normalized
  float* partial_lse = nullptr;  // base 2

  MLA_INLINE int groups(const Problem& p, QueryRange queries) const {
    return group_rows.quotient(p.queries.rows(queries) + group_rows.value() - 1) *
           p.kv_heads.value();
  }

  // Cut `index`, brought into range whatever the plan holds.
  MLA_INLINE Cut cut(const Problem& p, int index) const {
    const Cut end{p.batch, 0, 0, 0};
    if (index == 0) return {};
    if (index >= workers) return end;
    const Cut stored = cuts[index];
    if (stored.request >= p.batch) return end;
    return {greater(stored.request, 0), greater(stored.group, 0), clamp(stored.tile, 0, kMaxTiles),
            0};
  }
};

// What planning needs to know of one request.
class RequestCost {
 public:
  MLA_INLINE RequestCost(const Problem& p, const Schedule& s, int request)
      : groups_(greater(s.groups(p, p.queries.of(request, p.faults)), 1)),
        unit_(ceil_div(clamp(p.keys.lengths[request], 0, max_keys(p)), kTileKeys) + s.unit_cost) {}

  MLA_INLINE int64_t total() const { return int64_t{groups_} * unit_; }

  // The cut that leaves `cost` of this request behind it.
  MLA_INLINE Cut cut(const Schedule& s, int request, int64_t cost) const {
    const int64_t group = cost < unit_ ? 0 : cost / unit_;
    const auto within = static_cast<int>(cost - group * unit_);
    return {request, static_cast<int>(group), greater(within - s.unit_cost, 0), 0};
  }

 private:
  // A wild length should not take the workers from the other requests.
  MLA_INLINE static int max_keys(const Problem& p) {
    const int64_t capacity = int64_t{p.keys.table_len} * p.keys.page_size.value();
    return capacity == 0 ? kMaxKeys : static_cast<int>(lesser<int64_t>(capacity, kMaxKeys));
  }

  int groups_;
  int unit_;
};

// Deals the batch's total cost evenly to the workers.
class Shares {
 public:
  MLA_INLINE Shares(const Schedule& s, int64_t total)
      : count_(static_cast<int>(lesser<int64_t>(s.workers, total))),
        whole_(total / count_),
        spare_(static_cast<int>(total % count_)) {}

  // Workers that get any work.
  MLA_INLINE int count() const { return count_; }

  // The cost before cut `index`.
  MLA_INLINE int64_t start(int index) const { return whole_ * index + spare_ * index / count_; }

 private:
  int count_;
  int64_t whole_;
  int spare_;
};

// Walks forward through the requests to the ones that given costs fall in.
struct CutFinder {
  int request;
  int64_t cost_before;

  MLA_INLINE Cut advance_to(const Problem& p, const Schedule& s, int64_t cost) {
    for (; request < p.batch; ++request) {
      const RequestCost here(p, s, request);
      if (cost < cost_before + here.total()) return here.cut(s, request, cost - cost_before);
      cost_before += here.total();
    }
    return {p.batch, 0, 0, 0};
  }
};

}  // namespace mla
