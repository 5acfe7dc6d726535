// The tile scheduler: it follows a plan, from a worker's two split boundaries to the splits of one
// of its blocks.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"
#include "kernels/common/scheduler/split.hpp"

namespace mla {

// Yields the splits of one worker in order.
class TileScheduler {
 public:
  MLA_INLINE TileScheduler(const Problem& p, const Schedule& s, int worker)
      : at_(s.boundary(worker)), end_(s.boundary(worker + 1)), worker_(worker) {
    if (end_.before(at_)) p.faults.raise(Fault::kPlan);
  }

  // Gives the next split of the worker's block `member`, or returns false. A kernel that
  // `takes_breaks` gets consecutive fixed-size splits of a work item as one split: see Breaks.
  MLA_INLINE bool next(const Problem& p, const Schedule& s, int member, Split& split,
                       bool takes_breaks = false) {
    // Two equal boundaries inside a work item still yield an empty split, since the combine reads
    // its slot.
    while (at_.before(end_) || (!p.invariant && at_.tile > 0 && !end_.before(at_))) {
      const SplitBoundary from = at_;
      const QueryRange queries = p.queries_of(from.request);
      const int groups = s.groups(p, queries);
      at_ = from.group < groups - 1 ? SplitBoundary{from.request, from.group + 1, 0}
                                    : SplitBoundary{from.request + 1, 0, 0};
      if (from.group >= groups) continue;
      split = {
          {RowBlock::of_work_item(p, s, from.request, from.group, queries), -1, 0}, {}, {}, {}};
      Span tiles{};
      if (!p.invariant) {
        tiles = take_to_boundary(s, from, split);
      } else if (!take_fixed_split(p, s, from, queries, takes_breaks, split, tiles)) {
        continue;
      }
      const Share share{tiles.begin * kTileKeys, tiles.end * kTileKeys};
      if (p.queries.sparse()) {
        take_lists(p, queries, share, split);
      } else if (split.block.rows > 0) {
        take_positions(p, queries, share, split);
      }

      const RowBlock own = split.block.share(s, member);
      if (split.is_partial()) split.partial_row += own.first_row - split.block.first_row;
      split.block = own;
      return true;
    }
    return false;
  }

  // Returns the rows of the next split without advancing. Returns no rows if the boundaries and the
  // query offsets are not enough to tell.
  MLA_INLINE RowBlock peek(const Problem& p, const Schedule& s, int member) const {
    if (p.invariant || !at_.before(end_)) return {};
    const QueryRange queries = p.queries_of(at_.request);
    if (at_.group >= s.groups(p, queries)) return {};
    return RowBlock::of_work_item(p, s, at_.request, at_.group, queries).share(s, member);
  }

  // Returns the split that has all the keys of some rows, for a kernel that follows no plan. The
  // call must not be batch-invariant.
  MLA_INLINE static Split whole(const Problem& p, QueryRange queries, RowBlock block) {
    Split split{{block, -1, 0}, {}, {}, {}};
    if (p.queries.sparse()) {
      take_lists(p, queries, {0, kMaxKeys}, split);
    } else {
      take_positions(p, queries, {0, INT32_MAX}, split);
    }
    return split;
  }

 private:
  // A range of a work item's keys, counting from its first tile.
  using Share = Span;

  // Returns the tiles from `from` to the worker's end or the work item's, and sets the split's
  // partial row.
  MLA_INLINE Span take_to_boundary(const Schedule& s, SplitBoundary from, Split& split) const {
    const bool unfinished = from.same_work_item(end_);
    if (from.tile > 0 || unfinished) {
      const int slot = from.tile > 0 ? continuing_slot(worker_) : starting_slot(worker_);
      split.partial_row = slot * s.slot_rows;
    }
    return {from.tile, unfinished ? end_.tile : kMaxTiles};
  }

  // The same in batch-invariant mode, with the result in `tiles`. Returns whether the work item has
  // such a fixed-size split.
  MLA_INLINE bool take_fixed_split(const Problem& p, const Schedule& s, SplitBoundary from,
                                   QueryRange queries, bool takes_breaks, Split& split,
                                   Span& tiles) {
    const FixedSplits fixed_splits = FixedSplits::of(p, from.request, queries);
    const int fixed_split = from.tile;
    const int last = min(from.same_work_item(end_) ? end_.tile : kMaxTiles, fixed_splits.count);
    const int end = takes_breaks ? last : fixed_split + 1;
    if (end < fixed_splits.count) at_ = {from.request, from.group, end};
    tiles = {fixed_splits.first_tile(fixed_split), fixed_splits.first_tile(end)};
    split.breaks = {end - fixed_split - 1, fixed_splits.length(),
                    fixed_splits.length() +
                        min(fixed_split, fixed_splits.count) * fixed_splits.length() % kTileParts};
    split.fixed_split_rows = fixed_splits.rows;
    if (fixed_splits.count > 1 && fixed_split < fixed_splits.count)
      split.partial_row =
          fixed_splits.partial_row(s, from.request, fixed_split, split.block.place(p, queries));
    return fixed_split < fixed_splits.count;
  }

  MLA_INLINE static void take_positions(const Problem& p, QueryRange queries, Share share,
                                        Split& split) {
    const RowBlock& block = split.block;
    const KeyRange keys = p.keys_of(block.request);
    const Visibility visibility =
        Visibility::of(p.mask, p.queries, block.request, queries, keys, p.faults);
    split.visibility = visibility;
    Span wanted{visibility.begin(p.mask, block.token(p, 0)),
                visibility.end(p.mask, block.token(p, block.rows))};
    if (const int done = p.keys_done(block.request); done > 0) {
      if (done > visibility.unbroken_end(p.mask, queries.first_token))
        p.faults.raise(Fault::kPrefix);
      wanted.begin = min(done, wanted.end);
    }
    if (p.queries.listing == Listing::kBlocks) {
      const int q_block = (block.first_token - queries.first_token) / kBlockTokens;
      const auto [entries, count] = p.blocks.list(block.request, block.kv_head, q_block, p.faults);
      split.runs[0] = {entries, keys.pages, share.begin, min(share.end, count * kBlockTokens),
                       wanted,  keys.first};
      return;
    }
    // Tiles are aligned to pages. Keys in no cache have tiles aligned to the request's first key.
    const int grid = p.has_cache() ? 0 : keys.first;
    const auto tile_of = [&](int position) { return grid + ((position - grid) & -kTileKeys); };
    if (p.invariant) {
      // A work item's rows depend on the batch, so they may only add tiles that a given row does
      // not see at all. Fixed-size splits count from the request's first tile.
      const int first = visibility.begin(p.mask, queries.first_token);
      const int last = visibility.end(p.mask, queries.first_token + queries.count - 1);
      wanted = {split.is_partial() ? first : max(first, tile_of(wanted.begin)),
                min(last, tile_of(wanted.end + kTileKeys - 1))};
    }
    const int origin = tile_of(wanted.begin);
    const int length = wanted.end > wanted.begin ? wanted.end - origin : 0;
    split.runs[0] = {
        nullptr, keys.pages, origin + min(share.begin, length), origin + min(share.end, length),
        wanted,  keys.first};
  }

  // The second list starts on the tile after the first one's last, so no tile mixes two caches.
  MLA_INLINE static void take_lists(const Problem& p, QueryRange queries, Share share,
                                    Split& split) {
    const int request = split.block.request;
    const int token = split.block.first_token;
    int first_key = 0;
    MLA_UNROLL
    for (int index = 0; index < kSources; ++index) {
      const KeySource& source = p.sources[index];
      const int length = source.selection.length(request, token, p.faults);
      KeyRun& run = split.runs[index];
      run = {source.selection.list(request, token), nullptr, max(share.begin - first_key, 0),
             min(share.end - first_key, length),    {},      0};
      first_key += round_up(length, kTileKeys);
      if (!source.selection.holds_positions) continue;
      const KeyRange keys = source.pages.of(request, p.faults);
      run.pages = keys.pages;
      run.first = keys.first;
      run.wanted = {keys.first, keys.end};
      if (index > 0) continue;
      const Visibility visibility =
          Visibility::of(p.mask, p.queries, request, queries, keys, p.faults);
      run.wanted = {visibility.begin(p.mask, token), visibility.end(p.mask, token)};
    }
  }

  SplitBoundary at_;
  SplitBoundary end_;
  int worker_;
};

}  // namespace mla
