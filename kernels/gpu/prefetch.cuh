// Speculative prefetch: guesses a block's first keys, so that they are on their way to L2 while the
// tile scheduler is still finding the first split.
//
// A guess ignores the rarer features and runs before the prior kernel has finished. So it checks
// everything that it reads, raises no fault, and bypasses L1 to leave nothing stale there.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"

namespace mla::gpu {

// Reads a split boundary, bypassing L1.
MLA_DEVICE SplitBoundary fresh_boundary(const Schedule& s, int index) {
  return s.in_range(index, bit_cast<SplitBoundary>(
                               __ldcg(reinterpret_cast<const int4*>(s.stored_boundary(index)))));
}

// Guesses the slot of a request's key in a rectangular page table. It is absent unless `more`
// further keys follow it.
MLA_DEVICE KeySlot guess_paged_slot(const PagedKeys& pages, int request, int key, int more = 0) {
  const int index = pages.page_size.quotient(key);
  if (index >= pages.table_len) return {-1, 0};
  const int page = __ldcg(pages.table + request * pages.table_stride + index);
  const int64_t end = int64_t{__ldcg(pages.lengths + request)} - more;
  return {key < end && page < pages.num_pages ? page : -1, pages.page_size.remainder(key)};
}

// Guesses the slot of the key in one row of the tile that starts at a boundary.
MLA_DEVICE KeySlot guess_slot(const Problem& p, const Schedule& s, const SplitBoundary& boundary,
                              int row) {
  const Selection& lists = p.sources[0].selection;
  const PagedKeys& pages = p.sources[0].pages;
  int tile = boundary.tile;
  if (p.invariant) {
    const int length = p.queries.sparse() ? lists.topk : __ldcg(pages.lengths + boundary.request);
    tile = FixedSplits::of(p, ceil_div(clamp(length, 0, int{kMaxKeys}), kTileKeys), p.queries.q_len)
               .first_tile(tile);
  }
  const int key = tile * kTileKeys + row;
  if (!p.queries.sparse())
    return pages.offsets == nullptr ? guess_paged_slot(pages, boundary.request, key)
                                    : KeySlot{-1, 0};
  const int token = s.matrix_groups.quotient(boundary.group);
  if (token >= p.queries.q_len || p.queries.q_len > s.workers || key >= lists.topk) return {-1, 0};
  return pages.at_slot(__ldcg(lists.list(boundary.request, token) + key));
}

// Calls `prefetch` with the address and size of one key. The blocks of a worker want the same keys,
// so they share them out. `turn` numbers the calling threads within a block.
template <class Prefetch>
MLA_DEVICE void prefetch_first_keys(const Problem& p, const Schedule& s, int turn,
                                    Prefetch prefetch) {
  const SplitBoundary boundary = fresh_boundary(s, static_cast<int>(blockIdx.y));
  const int row = turn * s.blocks_per_worker + static_cast<int>(blockIdx.x);
  if (!s.is_plain || row >= kTileKeys || boundary.request >= p.batch || boundary.tile >= kMaxTiles)
    return;

  const KeySlot slot = guess_slot(p, s, boundary, row);
  const QuantizedTensor& rows = p.sources[0].rows;
  const Packing packing = packing_of(rows.format);
  const int bytes =
      packing.is_block() ? packing.row_bytes() : rows.rope_col * bits_of(rows.scheme.latent) / 8;
  if (slot.present()) prefetch(rows.latent.row({slot.page, slot.token, 0}), bytes);
}

}  // namespace mla::gpu
