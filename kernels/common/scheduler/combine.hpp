// Finding the partial results that a split-KV combine reads. A "part" is one split's result for a
// row.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"
#include "kernels/common/scheduler/split.hpp"

namespace mla {

// The consecutive split boundaries that lie inside one work item.
struct BoundaryRange {
  int first;
  int count;
};

class SplitWorkItem {
 public:
  RowBlock block;  // has no rows if there is nothing to combine

  // Returns the work item that `boundary` lies in or starts. The boundaries `inside` divide it, or
  // in batch-invariant mode its fixed-size splits do.
  MLA_INLINE static SplitWorkItem of(const Problem& p, const Schedule& s,
                                     const SplitBoundary& boundary, BoundaryRange inside) {
    SplitWorkItem work_item{};
    if (boundary.request >= s.end_request) return work_item;
    const QueryRange queries = p.queries_of(boundary.request);
    if (boundary.group >= s.groups(p, queries)) return work_item;
    work_item.block = RowBlock::of_work_item(p, s, boundary.request, boundary.group, queries);
    if (p.invariant) {
      const FixedSplits fixed_splits = FixedSplits::of(p, boundary.request, queries);
      work_item.parts_ = fixed_splits.count;
      work_item.step_ = fixed_splits.rows;
      work_item.first_ = work_item.base_ =
          fixed_splits.partial_row(s, boundary.request, 0, work_item.block.place(p, queries));
    } else {
      work_item.parts_ = inside.count + 1;
      work_item.step_ = continuing_slot(1) * s.slot_rows;
      work_item.first_ = starting_slot(inside.first - 1) * s.slot_rows;
      work_item.base_ = continuing_slot(inside.first - 1) * s.slot_rows;
    }
    if (work_item.parts_ == 1) work_item.block.rows = 0;
    return work_item;
  }

  MLA_INLINE int parts() const { return parts_; }
  MLA_INLINE RowIndex locate(const Problem& p, int row) const { return block.locate(p, row); }

  // Returns the index of one part of a row in Schedule::partials and Schedule::partial_max.
  MLA_INLINE int partial_row(const Schedule& /*s*/, int part, int row) const {
    return (part == 0 ? first_ : base_ + part * step_) + row;
  }

 private:
  int parts_;
  int first_;
  int base_;
  int step_;
};

// As SplitWorkItem, for all the work items of a request in batch-invariant mode.
struct SplitRequest {
  int request;
  QueryRange queries;
  FixedSplits fixed_splits;

  MLA_INLINE static SplitRequest of(const Problem& p, int request) {
    const QueryRange queries = p.queries_of(request);
    return {request, queries, FixedSplits::of(p, request, queries)};
  }

  MLA_INLINE int rows() const { return fixed_splits.count > 1 ? fixed_splits.rows : 0; }
  MLA_INLINE int parts() const { return fixed_splits.count; }

  MLA_INLINE RowIndex locate(const Problem& p, int row) const {
    const int head_rows = p.kv_heads.quotient(fixed_splits.rows);
    // A request that has this row has rows in each KV head.
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero)
    const int kv_head = row < head_rows ? 0 : row / head_rows;
    return p.queries.locate(request, queries.first_token, kv_head, row - kv_head * head_rows);
  }

  MLA_INLINE int partial_row(const Schedule& s, int part, int row) const {
    return fixed_splits.partial_row(s, request, part, row);
  }
};

// Returns a row's max logit in base 2. The call must want max logits.
template <class Source>
MLA_INLINE float combined_max2(const Schedule& s, const Source& source, int row) {
  float max2 = -kInfinity;
  MLA_NO_UNROLL
  for (int part = 0; part < source.parts(); ++part)
    max2 = fmaxf(max2, s.partial_max[source.partial_row(s, part, row)]);
  return max2;
}

template <class Source>
MLA_INLINE void store_combined_statistics(const Problem& p, const Schedule& s, const Source& source,
                                          int row, float lse2) {
  store_statistics(p, source.locate(p, row), lse2,
                   p.max_logits.data != nullptr ? combined_max2(s, source, row) : -kInfinity);
}

}  // namespace mla
