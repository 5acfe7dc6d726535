// Where the partial results are that a merge combines.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"
#include "kernels/common/scheduler/split.hpp"

namespace mla {

// The consecutive cuts that lie inside one unit.
struct CutRange {
  int first;
  int count;
};

class SplitUnit {
 public:
  RowBlock block;  // has no rows if there is nothing to merge

  // The unit that a cut lies in or starts, which `inside` divide, or else its pieces do.
  MLA_INLINE static SplitUnit of(const Problem& p, const Schedule& s, const Cut& cut,
                                 CutRange inside) {
    SplitUnit unit{};
    if (cut.request >= s.end_request) return unit;
    const QueryRange queries = p.queries_of(cut.request);
    if (cut.group >= s.groups(p, queries)) return unit;
    unit.block = RowBlock::of_unit(p, s, cut.request, cut.group, queries);
    if (p.invariant) {
      const Pieces pieces = Pieces::of(p, cut.request, queries);
      unit.parts_ = pieces.count;
      unit.step_ = pieces.rows;
      unit.first_ = unit.base_ =
          pieces.partial_row(s, cut.request, 0, unit.block.place(p, queries));
    } else {
      unit.parts_ = inside.count + 1;
      unit.step_ = continuing_slot(1) * s.slot_rows;
      unit.first_ = starting_slot(inside.first - 1) * s.slot_rows;
      unit.base_ = continuing_slot(inside.first - 1) * s.slot_rows;
    }
    if (unit.parts_ == 1) unit.block.rows = 0;
    return unit;
  }

  MLA_INLINE int parts() const { return parts_; }
  MLA_INLINE RowIndex locate(const Problem& p, int row) const { return block.locate(p, row); }

  // Where one part of a row is in partials and partial_max.
  MLA_INLINE int partial_row(const Schedule& /*s*/, int part, int row) const {
    return (part == 0 ? first_ : base_ + part * step_) + row;
  }

 private:
  int parts_;
  int first_;
  int base_;
  int step_;
};

// The same for all the units of a request in batch-invariant mode.
struct SplitRequest {
  int request;
  QueryRange queries;
  Pieces pieces;

  MLA_INLINE static SplitRequest of(const Problem& p, int request) {
    const QueryRange queries = p.queries_of(request);
    return {request, queries, Pieces::of(p, request, queries)};
  }

  MLA_INLINE int rows() const { return pieces.count > 1 ? pieces.rows : 0; }
  MLA_INLINE int parts() const { return pieces.count; }

  MLA_INLINE RowIndex locate(const Problem& p, int row) const {
    const int head_rows = p.kv_heads.quotient(pieces.rows);
    const int kv_head = row < head_rows ? 0 : row / head_rows;
    return p.queries.locate(request, queries.first_token, kv_head, row - kv_head * head_rows);
  }

  MLA_INLINE int partial_row(const Schedule& s, int part, int row) const {
    return pieces.partial_row(s, request, part, row);
  }
};

// A row's max logit in base 2, if the call wants those.
template <class Split>
MLA_INLINE float merged_max2(const Schedule& s, const Split& split, int row) {
  float max2 = -kInfinity;
  MLA_NO_UNROLL
  for (int part = 0; part < split.parts(); ++part)
    max2 = fmaxf(max2, s.partial_max[split.partial_row(s, part, row)]);
  return max2;
}

template <class Split>
MLA_INLINE void store_merged_statistics(const Problem& p, const Schedule& s, const Split& split,
                                        int row, float lse2) {
  store_statistics(p, split.locate(p, row), lse2,
                   p.max_logits.data != nullptr ? merged_max2(s, split, row) : -kInfinity);
}

}  // namespace mla
