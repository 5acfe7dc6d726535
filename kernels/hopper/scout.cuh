// Finding a block's first keys before its walk does.
#pragma once

#include "kernels/common/scout.cuh"
#include "kernels/hopper/feed.cuh"

namespace mla::hopper {

// For the accumulators, which have nothing else to do yet.
MLA_DEVICE void scout(const Problem& p, const Schedule& s, uint64_t policy) {
  constexpr int kWarps = kSides * kGroupWarps;
  const int turn = lane_index() * kWarps + static_cast<int>(threadIdx.x / kWarpLanes);
  mla::scout(p, s, turn, [&](const char* row, int bytes) { prefetch_bytes(row, bytes, policy); });
}

// Where a warp's keys start in its block's first tile. Absent unless it is certain that the
// walk will find them all there. It is for a call that has_plain_units(), and much the quicker.
MLA_DEVICE KeySlot sure_slot(const Problem& p, const Schedule& s, int warp) {
  wait_for_prior_kernel();
  // Hidden from the compiler, since arithmetic in uniform registers is slow.
  const int worker = __shfl_sync(kAllLanes, static_cast<int>(blockIdx.y), lane_index());
  const Cut at = s.cut(worker);
  if (!at.before(s.cut(worker + 1)) || at.group > 0 || at.tile >= kMaxTiles) return {-1, 0};

  const PagedKeys& pages = p.sources[0].pages;
  const int key = at.tile * kTileKeys + warp * kWarpRows;
  const int index = pages.page_size.quotient(key);
  if (index >= pages.table_len) return {-1, 0};
  const int page = pages.table[at.request * pages.table_stride + index];
  const int64_t seen_by_all = int64_t{pages.lengths[at.request]} - (p.queries.q_len - 1);
  const bool is_sure = key + kWarpRows <= seen_by_all && page < pages.num_pages;
  return {is_sure ? page : -1, pages.page_size.remainder(key)};
}

// Whether each request is one unit of consecutive keys from its first, with rows for every block.
inline bool has_plain_units(const Problem& p, const Schedule& s) {
  return s.is_plain && !p.invariant && !p.queries.sparse() && p.queries.offsets == nullptr &&
         p.sources[0].pages.offsets == nullptr && ceil_div(p.max_rows(), s.block_rows) == s.gang;
}

}  // namespace mla::hopper
