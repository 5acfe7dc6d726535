// Where the partial results are that a merge combines.
#pragma once

#include "kernels/common/pieces.hpp"
#include "kernels/common/segments.hpp"

namespace mla {

// A unit divided by the `cuts` consecutive cuts from `first_cut` on.
struct SplitUnit {
  RowBlock block;  // has no rows if the cut divides nothing, or a unit that is not there
  int first_cut;
  int cuts;

  MLA_INLINE static SplitUnit of(const Problem& p, const Schedule& s, const Cut& cut, int first_cut,
                                 int cuts) {
    if (cut.tile == 0) return {};
    const QueryRange queries = p.queries_of(cut.request);
    const bool exists = cut.group < s.groups(p, queries);
    return {exists ? RowBlock::of_unit(p, s, cut.request, cut.group, queries) : RowBlock{},
            first_cut, cuts};
  }

  MLA_INLINE int parts() const { return cuts + 1; }
  MLA_INLINE RowIndex locate(const Problem& p, int row) const { return block.locate(p, row); }

  // Where one part of a row is in partials and partial_lse.
  MLA_INLINE int partial_row(const Schedule& s, int part, int row) const {
    const int slot =
        part == 0 ? starting_slot(first_cut - 1) : continuing_slot(first_cut + part - 1);
    return slot * s.slot_rows + row;
  }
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

template <class Split>
MLA_INLINE void store_merged_statistics(const Problem& p, const Schedule& s, const Split& split,
                                        int row, RowIndex at, float lse2) {
  float max2 = -kInfinity;
  if (p.max_logits.data != nullptr) {
    for (int part = 0; part < split.parts(); ++part)
      max2 = fmaxf(max2, s.partial_max[split.partial_row(s, part, row)]);
  }
  store_statistics(p, at, lse2, max2);
}

}  // namespace mla
