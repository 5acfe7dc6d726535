// Finding a block's first keys and queries ahead of the tile scheduler, for speculative prefetches
// and prologue loads.
#pragma once

#include "kernels/gpu/prefetch.cuh"
#include "kernels/hopper/producer_mainloop.cuh"

namespace mla::gpu::hopper {

// Prefetches a query row to L2. `threads` threads share out its cache lines.
MLA_DEVICE void prefetch_query(const Problem& p, RowIndex at, int thread, int threads) {
  const char* first = p.q.latent.row(at);
  const int bytes = p.q.rope_col * bits_of(p.q.scheme.latent) / 8;
  MLA_NO_UNROLL
  for (int byte = thread * kCacheLineBytes; byte < bytes; byte += threads * kCacheLineBytes)
    prefetch_to_l2(first + byte);
}

// Prefetches the block's first keys to L2. The left PV consumer calls it, since it is idle until
// the first tile is ready.
MLA_DEVICE void prefetch_first_keys(const Problem& p, const Schedule& s, uint64_t policy) {
  const int turn = lane_index() * kGroupWarps + warp_in_group();
  gpu::prefetch_first_keys(p, s, turn,
                           [&](const char* row, int bytes) { bulk_prefetch(row, bytes, policy); });
}

// Prefetches the first queries of a sparse call. Its keys are too scattered to gain by a prefetch.
template <int kRows>
MLA_DEVICE void prefetch_first_queries(const Problem& p, const Schedule& s) {
  constexpr int kRowThreads = kSides * kGroupThreads / kRows;
  const SplitBoundary boundary = fresh_boundary(s, static_cast<int>(blockIdx.y));
  const int thread = static_cast<int>(threadIdx.x);
  const int token = s.matrix_groups.quotient(boundary.group);
  const int64_t block =
      int64_t{s.matrix_groups.remainder(boundary.group)} * s.blocks_per_worker + blockIdx.x;
  const int64_t head = block * kRows + thread / kRowThreads;
  if (boundary.request >= p.batch || token >= p.queries.q_len || p.queries.q_len > s.workers ||
      head >= p.queries.heads_per_kv.value())
    return;
  prefetch_query(p, {boundary.request, token, static_cast<int>(head)}, thread % kRowThreads,
                 kRowThreads);
}

// Returns the rows of a block's first split, if its boundaries are enough to tell them, and else no
// rows.
MLA_DEVICE RowBlock first_rows(const Problem& p, const Schedule& s, Listing listing) {
  const auto peek = [&](const Problem& known) __attribute__((always_inline)) {
    return TileScheduler(known, s, static_cast<int>(blockIdx.y))
        .peek(known, s, static_cast<int>(blockIdx.x));
  };
  wait_for_prior_kernel();
  if (s.is_simple) return peek(p.as_simple(listing));
  return s.is_plain ? peek(p.as_plain(listing)) : RowBlock{};
}

// Returns the slot of a warp's first key in its block's first tile, much faster than the tile
// scheduler would. It is absent unless all 16 of the warp's keys are certain to be there. The call
// must satisfy has_plain_work_items(). Until the prior kernel has finished, the result is only a
// guess.
MLA_DEVICE KeySlot first_slot(const Problem& p, const Schedule& s, int warp) {
  // The shuffle hides that this is uniform, since arithmetic in uniform registers is slow.
  const int worker = __shfl_sync(kAllLanes, static_cast<int>(blockIdx.y), lane_index());
  const SplitBoundary at = fresh_boundary(s, worker);
  if (!at.before(fresh_boundary(s, worker + 1)) || at.group > 0 || at.tile >= kMaxTiles)
    return {-1, 0};
  // Requiring q_len - 1 further keys ensures that a causal mask hides none of these.
  return guess_paged_slot(p.sources[0].pages, at.request, at.tile * kTileKeys + warp * kWarpRows,
                          kWarpRows - 1 + p.queries.q_len - 1);
}

// Whether this warp should prefetch. The blocks of a worker want the same keys, so they share them
// out.
MLA_DEVICE bool has_prefetch_turn(const Schedule& s, int warp) {
  const auto member = static_cast<int>(blockIdx.x);
  return s.blocks_per_worker == 1 || warp == member;
}

// Whether each request is one work item of consecutive keys from position 0, with rows for every
// block of a worker.
inline bool has_plain_work_items(const Problem& p, const Schedule& s) {
  return s.is_simple && !p.queries.sparse() &&
         ceil_div(p.max_rows(), s.block_rows) == s.blocks_per_worker;
}

}  // namespace mla::gpu::hopper
