// What a GPU's plan records of the dense batch that it was made for, so that a kernel can tell when
// the plan is stale.
//
// Request r belongs to slot r % kNotedSlots. The note of boundary i is the load of slot i, and the
// note after those is one worker's share of the whole load.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::gpu {

inline constexpr int kNotedSlots = 128;
inline constexpr int kShareNote = kNotedSlots;

// A request's load, in tiles. It leaves out what is particular to a kernel, so that kernels can
// follow each other's plans. It raises no fault, so it may be taken of lengths that are not yet
// written.
struct RoughLoad {
  static constexpr int kOverhead = 2;

  int work_items = 0;
  int item_load = 1;  // a work item's overhead, and then its tiles

  // read(pointer) loads an int. The call must have lengths.
  template <class Read>
  MLA_DEVICE static RoughLoad of(const Problem& p, const Schedule& s, int request, Read read) {
    const int32_t* offsets = p.queries.offsets;
    const int keys = clamp(read(p.sources[0].pages.lengths + request), 0, p.mask.before);
    int queries = p.queries.q_len;
    if (offsets != nullptr)
      queries = static_cast<int>(clamp<int64_t>(
          int64_t{read(offsets + request + 1)} - read(offsets + request), 0, p.queries.tokens));
    const int rows = queries * p.queries.heads_per_kv.value();
    return {s.group_rows.quotient(rows + s.group_rows.value() - 1) * p.kv_heads.value(),
            ceil_div(keys, int{kTileKeys}) + kOverhead};
  }

  MLA_DEVICE float total() const {
    return static_cast<float>(work_items) * static_cast<float>(item_load);
  }
};

template <class Read>
MLA_DEVICE float load_of_slot(const Problem& p, const Schedule& s, int slot, Read read) {
  float load = 0;
  MLA_NO_UNROLL
  for (int request = slot; request < s.end_request; request += kNotedSlots)
    load += RoughLoad::of(p, s, request, read).total();
  return load;
}

// Whether a slot's load has moved so far from its note that a worker may be left with half as much
// again as it should have. All of a work item's growth falls to its last worker.
MLA_DEVICE bool has_drifted(float load, float noted, float share) {
  constexpr float kSlack = 3;  // making a new plan takes about as long as this many tiles
  return load - noted > min(noted, share) / 2 + kSlack || noted - load > load / 2 + kSlack;
}

}  // namespace mla::gpu
