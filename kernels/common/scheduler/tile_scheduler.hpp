// Following a plan: from a worker's two cuts to the segments of one of its blocks.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"
#include "kernels/common/scheduler/split.hpp"

namespace mla {

// Yields, in order, the segments of block `member` of one worker's gang.
class SegmentWalker {
 public:
  MLA_INLINE SegmentWalker(const Problem& p, const Schedule& s, int worker)
      : at_(s.cut(worker)), end_(s.cut(worker + 1)), worker_(worker) {
    if (end_.before(at_)) p.faults.raise(Fault::kPlan);
  }

  // A kernel that `takes_breaks` gets all its pieces of a unit as one segment.
  MLA_INLINE bool next(const Problem& p, const Schedule& s, int member, Segment& segment,
                       bool takes_breaks = false) {
    // Equal cuts inside a unit still owe the merge an empty slot.
    while (at_.before(end_) || (!p.invariant && at_.tile > 0 && !end_.before(at_))) {
      const Cut from = at_;
      const QueryRange queries = p.queries_of(from.request);
      const int groups = s.groups(p, queries);
      at_ = from.group < groups - 1 ? Cut{from.request, from.group + 1, 0}
                                    : Cut{from.request + 1, 0, 0};
      if (from.group >= groups) continue;
      segment = {{RowBlock::of_unit(p, s, from.request, from.group, queries), -1, 0}, {}, {}, {}};
      Span tiles{};
      if (!p.invariant) {
        tiles = take_to_cut(s, from, segment);
      } else if (!take_piece(p, s, from, queries, takes_breaks, segment, tiles)) {
        continue;
      }
      const Share share{tiles.begin * kTileKeys, tiles.end * kTileKeys};
      if (p.queries.sparse()) {
        take_lists(p, queries, share, segment);
      } else if (segment.block.rows > 0) {
        take_positions(p, queries, share, segment);
      }

      const RowBlock own = segment.block.share(s, member);
      if (segment.is_partial()) segment.partial_row += own.first_row - segment.block.first_row;
      segment.block = own;
      return true;
    }
    return false;
  }

  // The rows of the next segment, or none if it takes more than the cuts and the queries to tell.
  MLA_INLINE RowBlock peek(const Problem& p, const Schedule& s, int member) const {
    if (p.invariant || !at_.before(end_)) return {};
    const QueryRange queries = p.queries_of(at_.request);
    if (at_.group >= s.groups(p, queries)) return {};
    return RowBlock::of_unit(p, s, at_.request, at_.group, queries).share(s, member);
  }

 private:
  // Of a unit's keys, counting from its first tile.
  using Share = Span;

  // These two give a range of tiles.
  MLA_INLINE Span take_to_cut(const Schedule& s, Cut from, Segment& segment) const {
    const bool unfinished = from.same_unit(end_);
    if (from.tile > 0 || unfinished) {
      const int slot = from.tile > 0 ? continuing_slot(worker_) : starting_slot(worker_);
      segment.partial_row = slot * s.slot_rows;
    }
    return {from.tile, unfinished ? end_.tile : kMaxTiles};
  }

  // Returns whether the unit has such a piece.
  MLA_INLINE bool take_piece(const Problem& p, const Schedule& s, Cut from, QueryRange queries,
                             bool takes_breaks, Segment& segment, Span& tiles) {
    const Pieces pieces = Pieces::of(p, from.request, queries);
    const int piece = from.tile;
    const int last = lesser(from.same_unit(end_) ? end_.tile : kMaxTiles, pieces.count);
    const int end = takes_breaks ? last : piece + 1;
    if (end < pieces.count) at_ = {from.request, from.group, end};
    tiles = {pieces.first_tile(piece), pieces.first_tile(end)};
    segment.breaks = {end - piece - 1, pieces.length(),
                      pieces.length() + lesser(piece, pieces.count) * pieces.length() % kTileParts};
    segment.piece_rows = pieces.rows;
    if (pieces.count > 1 && piece < pieces.count)
      segment.partial_row =
          pieces.partial_row(s, from.request, piece, segment.block.place(p, queries));
    return piece < pieces.count;
  }

  MLA_INLINE static void take_positions(const Problem& p, QueryRange queries, Share share,
                                        Segment& segment) {
    const RowBlock& block = segment.block;
    const KeyRange keys = p.keys_of(block.request);
    const Visibility visibility =
        Visibility::of(p.mask, p.queries, block.request, queries, keys, p.faults);
    segment.visibility = visibility;
    Span wanted{visibility.begin(p.mask, block.token(p, 0)),
                visibility.end(p.mask, block.token(p, block.rows))};
    if (const int done = p.keys_done(block.request); done > 0) {
      if (done > visibility.unbroken_end(p.mask, queries.first_token))
        p.faults.raise(Fault::kPrefix);
      wanted.begin = lesser(done, wanted.end);
    }
    if (p.queries.listing == Listing::kBlocks) {
      const int q_block = (block.first_token - queries.first_token) / kBlockTokens;
      const auto [entries, count] = p.blocks.list(block.request, block.kv_head, q_block, p.faults);
      segment.runs[0] = {entries, keys.pages, share.begin, lesser(share.end, count * kBlockTokens),
                         wanted,  keys.first};
      return;
    }
    // Tiles line up with pages, or with no table, with the request wherever it lies.
    const int grid = p.has_cache() ? 0 : keys.first;
    const auto tile_of = [&](int position) { return grid + ((position - grid) & -kTileKeys); };
    if (p.invariant) {
      // How many rows a unit has depends on the batch, so that may only add tiles that a row does
      // not see at all. Pieces count from the request's first tile.
      const int first = visibility.begin(p.mask, queries.first_token);
      const int last = visibility.end(p.mask, queries.first_token + queries.count - 1);
      wanted = {segment.is_partial() ? first : greater(first, tile_of(wanted.begin)),
                lesser(last, tile_of(wanted.end + kTileKeys - 1))};
    }
    const int origin = tile_of(wanted.begin);
    const int length = wanted.end > wanted.begin ? wanted.end - origin : 0;
    segment.runs[0] = {nullptr,
                       keys.pages,
                       origin + lesser(share.begin, length),
                       origin + lesser(share.end, length),
                       wanted,
                       keys.first};
  }

  // The second list starts on the tile after the first one's last, so no tile mixes two caches.
  MLA_INLINE static void take_lists(const Problem& p, QueryRange queries, Share share,
                                    Segment& segment) {
    const int request = segment.block.request;
    const int token = segment.block.first_token;
    int first_key = 0;
    MLA_UNROLL
    for (int index = 0; index < kSources; ++index) {
      const KeySource& source = p.sources[index];
      const int length = source.selection.length(request, token, p.faults);
      KeyRun& run = segment.runs[index];
      run = {source.selection.list(request, token), nullptr, greater(share.begin - first_key, 0),
             lesser(share.end - first_key, length), {},      0};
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

  Cut at_;
  Cut end_;
  int worker_;
};

}  // namespace mla
