// Combining the partial results of a unit that was cut.
#pragma once

#include "kernels/common/segments.hpp"

namespace mla {

// Whether cut `index` divides the unit of `cut`, rather than lying elsewhere or at its start.
MLA_INLINE bool divides_unit(const Problem& p, const Schedule& s, int index, const Cut& cut) {
  const Cut other = s.cut(p, index);
  return other.tile > 0 && other.same_unit(cut);
}

// A unit divided by the `cuts` consecutive cuts from `first_cut` on.
struct SplitUnit {
  RowBlock block;  // has no rows if a stale plan names a unit that is not there
  int first_cut;
  int cuts;

  MLA_INLINE static SplitUnit of(const Problem& p, const Schedule& s, const Cut& cut, int first_cut,
                                 int cuts) {
    const QueryRange queries = p.queries.of(cut.request, p.faults);
    const bool exists = cut.group < s.groups(p, queries);
    return {exists ? RowBlock::of_unit(p, s, cut.request, cut.group, queries) : RowBlock{},
            first_cut, cuts};
  }

  MLA_INLINE int parts() const { return cuts + 1; }

  // Where one part of a row is in partial_out and partial_lse.
  MLA_INLINE int partial_row(const Schedule& s, int part, int row) const {
    const int slot = part == 0 ? starting_slot(first_cut - 1) : continuing_slot(first_cut + part - 1);
    return slot * s.slot_rows + row;
  }
};

}  // namespace mla
