// A block's loop over its splits. One thread runs the tile scheduler, with its state in smem so
// that it takes no registers. A barrier on each side of that step protects the state.
#pragma once

#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/gpu/wave.hpp"
#include "kernels/hip/call.hpp"

namespace mla::gpu::hip {

struct BlockScheduler {
  TileScheduler tile_scheduler;
  Split split;  // has no rows once the block has no more work
  Span unmasked;

  template <bool kMayListBlocks, class Body>
  MLA_DEVICE void for_each_split(const Call& call, int worker, int member, Body body) {
    if (thread_index() == 0) tile_scheduler = TileScheduler(call.p, call.s, worker);
    for (;;) {
      const Call& fresh = unhoisted_first_parameter(call);
      if (!kMayListBlocks && fresh.p.queries.listing == Listing::kBlocks) __builtin_unreachable();
      if (thread_index() == 0) advance(fresh.p, fresh.s, member);
      __syncthreads();
      if (uniform(split.block.rows) == 0) return;
      body();
      __syncthreads();
    }
  }

 private:
  MLA_DEVICE void advance(const Problem& p, const Schedule& s, int member) {
    split.block.rows = 0;
    while (split.block.rows == 0) {
      if (tile_scheduler.next(p, s, member, split)) continue;
      split.block.rows = 0;
      return;
    }
    unmasked = p.queries.listing != Listing::kNone ? Span{0, INT32_MAX} : split.unmasked(p);
  }
};

}  // namespace mla::gpu::hip
