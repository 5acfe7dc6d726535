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
  int share;  // which of a worker's shares of rows the block takes of the next split

  template <bool kMayListBlocks, class Body>
  MLA_DEVICE void for_each_split(const Call& call, int worker, int member, Body body) {
    if (thread_index() == 0) {
      tile_scheduler = TileScheduler(call.p, call.s, worker);
      share = member;
    }
    for (;;) {
      const Call& fresh = unhoisted_first_parameter(call);
      if (!kMayListBlocks && fresh.p.queries.listing == Listing::kBlocks) __builtin_unreachable();
      if (thread_index() == 0) advance(fresh.p, fresh.s);
      __syncthreads();
      if (uniform(split.block.rows) == 0) return;
      body();
      __syncthreads();
    }
  }

 private:
  MLA_DEVICE void advance(const Problem& p, const Schedule& s) {
    split.block.rows = 0;
    while (split.block.rows == 0) {
      const bool found = tile_scheduler.next(p, s, share, split);
      // A causal mask leaves later rows more keys, so a worker's blocks swap ends after each split.
      share = s.blocks_per_worker - 1 - share;
      if (found) continue;
      split.block.rows = 0;
      return;
    }
    unmasked = {0, INT32_MAX};
    if (p.queries.listing != Listing::kNone || !p.mask.hides_any()) return;
    skip_masked_tiles(p);
    unmasked = split.unmasked(p);
  }

  // A split has the keys of all the worker's rows. This drops the tiles at both of its ends that
  // none of this block's rows sees.
  MLA_DEVICE void skip_masked_tiles(const Problem& p) {
    KeyRun& run = split.runs[0];
    const int begin = split.visibility.begin(p.mask, split.block.token(p, 0));
    const int end = split.visibility.end(p.mask, split.block.token(p, split.block.rows));
    run.end = min(run.end, run.begin + round_up(max(end - run.begin, 0), kTileKeys));
    run.begin += max(begin - run.begin, 0) & -kTileKeys;
  }
};

}  // namespace mla::gpu::hip
