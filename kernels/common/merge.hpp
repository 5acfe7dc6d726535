// Combining the partial results of a unit that was cut.
#pragma once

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
    const QueryRange queries = p.queries.of(cut.request, p.faults);
    const bool exists = cut.group < s.groups(p, queries);
    return {exists ? RowBlock::of_unit(p, s, cut.request, cut.group, queries) : RowBlock{},
            first_cut, cuts};
  }

  MLA_INLINE int parts() const { return cuts + 1; }

  // Where one part of a row is in partials and partial_lse.
  MLA_INLINE int partial_row(const Schedule& s, int part, int row) const {
    const int slot =
        part == 0 ? starting_slot(first_cut - 1) : continuing_slot(first_cut + part - 1);
    return slot * s.slot_rows + row;
  }

  MLA_INLINE void store_statistics(const Problem& p, const Schedule& s, int row, float lse2) const {
    float max2 = -kInfinity;
    if (p.max_logits.data != nullptr) {
      for (int part = 0; part < parts(); ++part)
        max2 = fmaxf(max2, s.partial_max[partial_row(s, part, row)]);
    }
    block.store_statistics(p, row, lse2, max2);
  }
};

}  // namespace mla
