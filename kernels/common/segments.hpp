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

// Consecutive rows of one matrix of queries.
struct RowBlock {
  int request;
  int first_token;
  int kv_head;
  int first_row;
  int rows;  // may be 0

  MLA_INLINE static RowBlock of_unit(const Problem& p, const Schedule& s, int request, int group,
                                     QueryRange queries) {
    int row_group = p.kv_heads.quotient(group);
    int first_token = queries.first_token;
    if (p.queries.sparse) {
      first_token += s.query_in_turn(s.query_groups.quotient(row_group), queries.count);
      row_group = s.query_groups.remainder(row_group);
    }
    const int first_row = row_group * s.group_rows.value();
    return {request, first_token, p.kv_heads.remainder(group), first_row,
            lesser(p.queries.rows(queries) - first_row, s.group_rows.value())};
  }

  MLA_INLINE RowIndex locate(const Problem& p, int row) const {
    return p.queries.locate(request, first_token, kv_head, first_row + row);
  }

  // Takes a row's LSE and max logit in base 2.
  MLA_INLINE void store_statistics(const Problem& p, int row, float lse2, float max2) const {
    const RowIndex at = locate(p, row);
    if (p.lse.data != nullptr) *reinterpret_cast<float*>(p.lse.row(at)) = lse2 * kLn2;
    if (p.max_logits.data != nullptr) *reinterpret_cast<float*>(p.max_logits.row(at)) = max2 * kLn2;
  }

  // What the head's sink leaves of a row's output. Rows past the block's last have no head.
  MLA_INLINE float sink_factor(const Problem& p, int row, float lse2) const {
    if (p.sinks == nullptr || row >= rows || lse2 == -kInfinity) return 1.0F;
    return fast_reciprocal(1.0F + fast_exp2(p.sinks[locate(p, row).head] * kLog2e - lse2));
  }
};

// One block's share of a segment.
struct Segment {
  RowBlock block;
  KeyRun runs[kSources];  // the same for the whole gang
  Visibility visibility;
  int partial_row;  // where row 0 goes in the slots; negative if the unit is whole

  MLA_INLINE bool is_partial() const { return partial_row >= 0; }

  // Not runs[source], which would keep a segment out of registers.
  MLA_INLINE KeyRun run(int source) const { return source == 0 ? runs[0] : runs[1]; }

  MLA_INLINE bool has_keys() const { return !runs[0].empty() || !runs[1].empty(); }

  // Row `row` sees the keys before this one. Rows past the block's last count as the last.
  MLA_INLINE int visible_end(const Problem& p, int row) const {
    const int unit_row = block.first_row + lesser(row, block.rows - 1);
    return visibility.end(p.queries.heads_per_kv.quotient(unit_row));
  }

  MLA_INLINE void store_statistics(const Problem& p, const Schedule& s, int row, float lse2,
                                   float max2) const {
    if (!is_partial()) {
      block.store_statistics(p, row, lse2, max2);
      return;
    }
    s.partial_lse[partial_row + row] = lse2;
    if (p.max_logits.data != nullptr) s.partial_max[partial_row + row] = max2;
  }

  // The merge applies the sinks to a unit that was cut.
  MLA_INLINE float sink_factor(const Problem& p, int row, float lse2) const {
    return is_partial() ? 1.0F : block.sink_factor(p, row, lse2);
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
    return next(p, s, member, segment, p.queries.sparse);
  }

  // For kernels that know whether the call is sparse when they are compiled.
  MLA_INLINE bool next(const Problem& p, const Schedule& s, int member, Segment& segment,
                       bool sparse) {
    // Equal cuts inside a unit still owe the merge an empty slot.
    while (at_.before(end_) || (at_.tile > 0 && !end_.before(at_))) {
      const Cut from = at_;
      const QueryRange queries = p.queries.of(from.request, p.faults);
      const int groups = s.groups(p, queries);
      at_ = from.group < groups - 1 ? Cut{from.request, from.group + 1, 0, 0}
                                    : Cut{from.request + 1, 0, 0, 0};
      if (from.group < groups) {
        segment = describe(p, s, member, from, queries, sparse);
        return true;
      }
    }
    return false;
  }

 private:
  MLA_INLINE Segment describe(const Problem& p, const Schedule& s, int member, Cut from,
                              QueryRange queries, bool sparse) const {
    const bool unfinished = from.same_unit(end_);
    const int begin = from.tile * kTileKeys;
    const int end = (unfinished ? end_.tile : kMaxTiles) * kTileKeys;
    Segment segment{
        RowBlock::of_unit(p, s, from.request, from.group, queries), {}, {kMaxKeys, 0}, -1};
    if (sparse) {
      take_lists(p, queries, begin, end, segment);
    } else {
      take_pages(p, queries, begin, end, segment);
    }

    const int skipped = lesser(member * s.block_rows, segment.block.rows);
    segment.block.first_row += skipped;
    segment.block.rows = lesser(segment.block.rows - skipped, s.block_rows);
    if (from.tile > 0 || unfinished) {
      const int slot = from.tile > 0 ? continuing_slot(worker_) : starting_slot(worker_);
      segment.partial_row = slot * s.slot_rows + skipped;
    }
    return segment;
  }

  MLA_INLINE static void take_pages(const Problem& p, QueryRange queries, int begin, int end,
                                    Segment& segment) {
    const KeyRange keys = p.sources[0].pages.of(segment.block.request, p.faults);
    segment.visibility = Visibility::of(p.mask, queries.count, keys.length);
    const int last_seen = segment.visible_end(p, segment.block.rows - 1);
    segment.runs[0] = {nullptr, keys.pages, begin, lesser(lesser(keys.readable, end), last_seen),
                       0};
  }

  // The second list starts on the tile after the first one's last, so no tile mixes two caches.
  MLA_INLINE static void take_lists(const Problem& p, QueryRange queries, int begin, int end,
                                    Segment& segment) {
    const int request = segment.block.request;
    const int token = segment.block.first_token;
    int first_key = 0;
    MLA_UNROLL
    for (int index = 0; index < kSources; ++index) {
      const KeySource& source = p.sources[index];
      const int length = source.selection.length(request, token, p.faults);
      KeyRun& run = segment.runs[index];
      run = {source.selection.list(request, token), nullptr, greater(begin - first_key, 0),
             lesser(end - first_key, length), 0};
      first_key += round_up(length, kTileKeys);
      if (!source.selection.holds_positions) continue;
      const KeyRange keys = source.pages.of(request, p.faults);
      const Visibility visibility =
          Visibility::of(index == 0 ? p.mask : Mask::kNone, queries.count, keys.length);
      run.pages = keys.pages;
      run.limit = lesser(keys.readable, visibility.end(token - queries.first_token));
    }
  }

  Cut at_;
  Cut end_;
  int worker_;
};

}  // namespace mla
