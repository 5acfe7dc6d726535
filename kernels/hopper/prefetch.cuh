// Finding a block's first keys and queries before its walk does.
#pragma once

#include "kernels/gpu/prefetch.cuh"
#include "kernels/hopper/producer_mainloop.cuh"

namespace mla::gpu::hopper {

// For one of `threads`, which share out its lines.
MLA_DEVICE void prefetch_query(const Problem& p, RowIndex at, int thread, int threads) {
  const char* first = p.q.latent.row(at);
  const int bytes = p.q.rope_col * bits_of(p.q.scheme.latent) / 8;
  MLA_NO_UNROLL
  for (int byte = thread * kCacheLineBytes; byte < bytes; byte += threads * kCacheLineBytes)
    prefetch_to_l2(first + byte);
}

// For the accumulators, which have nothing else to do yet.
MLA_DEVICE void prefetch_first_keys(const Problem& p, const Schedule& s, uint64_t policy) {
  constexpr int kWarps = kSides * kGroupWarps;
  const int turn = lane_index() * kWarps + static_cast<int>(threadIdx.x / kWarpLanes);
  gpu::prefetch_first_keys(p, s, turn,
                           [&](const char* row, int bytes) { bulk_prefetch(row, bytes, policy); });
}

// The same for the first queries of a sparse call. Its keys are too scattered to gain by it.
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

// The rows of a block's first segment, which can usually be told from its cuts. Else none.
MLA_DEVICE RowBlock first_rows(const Problem& p, const Schedule& s, Listing listing) {
  const auto peek = [&](const Problem& known) __attribute__((always_inline)) {
    return TileScheduler(known, s, static_cast<int>(blockIdx.y))
        .peek(known, s, static_cast<int>(blockIdx.x));
  };
  wait_for_prior_kernel();
  if (s.is_simple) return peek(p.as_simple(listing));
  return s.is_plain ? peek(p.as_plain(listing)) : RowBlock{};
}

// Where a warp's keys start in its block's first tile. Absent unless the walk will find them all
// there. It is for a call that has_plain_work_items(), and much the quicker. Before the prior
// kernel has finished, it is only a guess.
MLA_DEVICE KeySlot first_slot(const Problem& p, const Schedule& s, int warp) {
  // Hidden from the compiler, since arithmetic in uniform registers is slow.
  const int worker = __shfl_sync(kAllLanes, static_cast<int>(blockIdx.y), lane_index());
  const SplitBoundary at = fresh_boundary(s, worker);
  if (!at.before(fresh_boundary(s, worker + 1)) || at.group > 0 || at.tile >= kMaxTiles)
    return {-1, 0};
  // A causal mask hides no key that all the queries follow.
  return guess_paged_slot(p.sources[0].pages, at.request, at.tile * kTileKeys + warp * kWarpRows,
                          kWarpRows - 1 + p.queries.q_len - 1);
}

// The blocks of a gang want the same keys.
MLA_DEVICE bool has_prefetch_turn(const Schedule& s, int warp) {
  const auto member = static_cast<int>(blockIdx.x);
  return s.blocks_per_worker == 1 || warp == member;
}

// Whether each request is one unit of consecutive keys from its first, with rows for every block.
inline bool has_plain_work_items(const Problem& p, const Schedule& s) {
  return s.is_simple && !p.queries.sparse() &&
         ceil_div(p.max_rows(), s.block_rows) == s.blocks_per_worker;
}

}  // namespace mla::gpu::hopper
