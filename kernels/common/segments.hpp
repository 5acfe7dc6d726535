// What a block does under a plan, and where its results go.
//
// A segment is the part of one unit that falls to one worker. A whole unit is written straight to
// the output. Otherwise worker w writes slot 2w if it continues a unit and slot 2w + 1 if it starts
// one that it does not finish, and a merge combines the slots afterwards.
#pragma once

#include "kernels/common/plan.hpp"
#include "kernels/common/softmax.hpp"

namespace mla {

MLA_INLINE int continuing_slot(int worker) { return 2 * worker; }
MLA_INLINE int starting_slot(int worker) { return 2 * worker + 1; }

// Consecutive rows of one request and KV head.
struct RowBlock {
  int request;
  int first_token;
  int kv_head;
  int first_row;
  int rows;  // may be 0

  MLA_INLINE static RowBlock of_unit(const Problem& p, const Schedule& s, int request, int group,
                                     QueryRange queries) {
    const int first_row = p.kv_heads.quotient(group) * s.group_rows.value();
    return {request, queries.first_token, p.kv_heads.remainder(group), first_row,
            lesser(p.queries.rows(queries) - first_row, s.group_rows.value())};
  }

  MLA_INLINE RowIndex locate(const Problem& p, int row) const {
    return p.queries.locate(request, first_token, kv_head, first_row + row);
  }

  MLA_INLINE void store_lse(const Problem& p, int row, float lse2) const {
    if (p.lse.data != nullptr) *reinterpret_cast<float*>(p.lse.row(locate(p, row))) = lse2 * kLn2;
  }
};

// One block's share of a segment.
struct Segment {
  RowBlock block;
  const int32_t* pages;
  int begin_key;  // a multiple of kTileKeys
  int end_key;    // the same for the whole gang; at least begin_key
  Visibility visibility;
  int partial_row;  // where row 0 goes in the slots; negative if the unit is whole

  MLA_INLINE bool is_partial() const { return partial_row >= 0; }

  // Row `row` sees the keys before this one. Rows past the block's last count as the last.
  MLA_INLINE int visible_end(const Problem& p, int row) const {
    const int unit_row = block.first_row + lesser(row, block.rows - 1);
    return visibility.end(p.queries.heads_per_kv.quotient(unit_row));
  }

  MLA_INLINE void store_lse(const Problem& p, const Schedule& s, int row, float lse2) const {
    if (is_partial()) {
      s.partial_lse[partial_row + row] = lse2;
    } else {
      block.store_lse(p, row, lse2);
    }
  }
};

// Yields, in order, the segments of block `member` of one worker's gang.
class SegmentWalker {
 public:
  MLA_INLINE SegmentWalker(const Problem& p, const Schedule& s, int worker)
      : at_(s.cut(p, worker)), end_(s.cut(p, worker + 1)), worker_(worker) {
    if (end_.before(at_)) p.faults.raise(Fault::kPlan);
  }

  MLA_INLINE bool next(const Problem& p, const Schedule& s, int member, Segment& segment) {
    // Equal cuts inside a unit still owe the merge an empty slot.
    while (at_.before(end_) || (at_.tile > 0 && !end_.before(at_))) {
      const Cut from = at_;
      const QueryRange queries = p.queries.of(from.request, p.faults);
      const int groups = s.groups(p, queries);
      at_ = from.group < groups - 1 ? Cut{from.request, from.group + 1, 0, 0}
                                    : Cut{from.request + 1, 0, 0, 0};
      if (from.group < groups) {
        segment = describe(p, s, member, from, queries);
        return true;
      }
    }
    return false;
  }

 private:
  MLA_INLINE Segment describe(const Problem& p, const Schedule& s, int member, Cut from,
                              QueryRange queries) const {
    const KeyRange keys = p.keys.of(from.request, p.faults);
    const bool unfinished = from.same_unit(end_);
    Segment segment{RowBlock::of_unit(p, s, from.request, from.group, queries),
                    keys.pages,
                    from.tile * kTileKeys,
                    lesser(keys.readable, (unfinished ? end_.tile : kMaxTiles) * kTileKeys),
                    Visibility::of(p.mask, queries.count, keys.length),
                    -1};
    const int last_seen = segment.visible_end(p, segment.block.rows - 1);
    segment.end_key = greater(lesser(segment.end_key, last_seen), segment.begin_key);

    const int skipped = lesser(member * s.block_rows, segment.block.rows);
    segment.block.first_row += skipped;
    segment.block.rows = lesser(segment.block.rows - skipped, s.block_rows);
    if (from.tile > 0 || unfinished) {
      const int slot = from.tile > 0 ? continuing_slot(worker_) : starting_slot(worker_);
      segment.partial_row = slot * s.slot_rows + skipped;
    }
    return segment;
  }

  Cut at_;
  Cut end_;
  int worker_;
};

}  // namespace mla
