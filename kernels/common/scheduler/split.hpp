// A split: what a block computes at a time, and where its results go.
//
// A split is the part of one work item that falls to one worker. If that is the whole item, it is
// written straight to the output. Otherwise it is a partial result, which is combined with the
// others afterwards. Worker w writes slot 2w if it continues a work item, and slot 2w + 1 if it
// starts one that it does not finish.
#pragma once

#include "kernels/common/attention/softmax.hpp"
#include "kernels/common/scheduler/plan.hpp"

namespace mla {

MLA_INLINE int continuing_slot(int worker) { return 2 * worker; }
MLA_INLINE int starting_slot(int worker) { return 2 * worker + 1; }

// Writes a row's LSE and max logit, both given in base 2, if the call wants them.
MLA_INLINE void store_statistics(const Problem& p, RowIndex at, float lse2, float max2) {
  if (p.lse.data != nullptr)
    *reinterpret_cast<float*>(p.lse.row(at)) = reported_lse(lse2 * kLn2, p.empty_lse_is_positive);
  if (p.max_logits.data != nullptr) *reinterpret_cast<float*>(p.max_logits.row(at)) = max2 * kLn2;
}

// Consecutive rows of one matrix of queries.
struct RowBlock {
  int request;
  int first_token;
  int kv_head;
  int first_row;
  int rows;  // may be 0

  MLA_INLINE static RowBlock of_work_item(const Problem& p, const Schedule& s, int request,
                                          int group, QueryRange queries) {
    const int row_groups = s.row_groups(p, queries);
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a request with this group has some
    const int kv_head = group < row_groups ? 0 : group / row_groups;
    const int turn = group - kv_head * row_groups;
    // Row groups alternate between the two ends, since a causal mask makes later rows more
    // expensive.
    int row_group = turn % 2 == 0 ? turn / 2 : row_groups - 1 - turn / 2;
    int skipped = 0;
    if (p.queries.listing != Listing::kNone) {
      const int matrix = s.matrix_groups.quotient(turn);
      skipped = p.queries.sparse()
                    ? s.query_in_turn(matrix, p.queries.matrices(queries)) << p.queries.union_log2
                    : matrix * kBlockTokens;
      row_group = s.matrix_groups.remainder(turn);
    }
    const int tokens = min(p.queries.matrix_tokens(queries), queries.count - skipped);
    const int first_row = row_group * s.group_rows.value();
    return {request, queries.first_token + skipped, kv_head, first_row,
            clamp(tokens * p.queries.heads_per_kv.value() - first_row, 0, s.group_rows.value())};
  }

  // Returns the rows that fall to block `member` of a worker.
  MLA_INLINE RowBlock share(const Schedule& s, int member) const {
    const int skipped = min(member * s.block_rows, rows);
    return {request, first_token, kv_head, first_row + skipped, min(rows - skipped, s.block_rows)};
  }

  // Returns the index of the first row among all the request's rows, which count by KV head, then
  // token, then head.
  MLA_INLINE int place(const Problem& p, QueryRange queries) const {
    const int tokens = kv_head * queries.count + first_token - queries.first_token;
    return tokens * p.queries.heads_per_kv.value() + first_row;
  }

  // Returns a row's query token. Rows past the last count as the last.
  MLA_INLINE int token(const Problem& p, int row) const {
    return first_token + p.queries.heads_per_kv.quotient(first_row + min(row, rows - 1));
  }

  MLA_INLINE RowIndex locate(const Problem& p, int row) const {
    return p.queries.locate(request, first_token, kv_head, first_row + row);
  }
};

// The query rows that one block has in a split, and where their results go.
struct Destination {
  RowBlock block;
  // Where row 0 goes among the partial results; negative if the work item is not split.
  int partial_row;
  int fixed_split_rows;  // what a break (see Breaks) adds to partial_row

  MLA_INLINE Destination after_break() const {
    return {block, partial_row + fixed_split_rows, fixed_split_rows};
  }
  MLA_INLINE bool is_partial() const { return partial_row >= 0; }

  // Writes a row's statistics. The LSE of a partial result is stored with its values instead.
  MLA_INLINE void store_statistics(const Problem& p, const Schedule& s, int row, float lse2,
                                   float max2) const {
    if (!is_partial()) {
      mla::store_statistics(p, block.locate(p, row), lse2, max2);
      return;
    }
    if (p.max_logits.data != nullptr) s.partial_max[partial_row + row] = max2;
  }

  // Returns a row's sink_logit(). A partial result has none, since the combine applies the sinks,
  // and nor have rows past the block's last, which belong to no head.
  MLA_INLINE float sink_logit(const Problem& p, int row) const {
    if (p.sinks == nullptr || is_partial() || row >= block.rows) return -kInfinity;
    return mla::sink_logit(p.sinks, block.locate(p, row).head);
  }
};

// In batch-invariant mode, a split may span several fixed-size splits. A break is the border
// between two of them, where the kernel writes a partial result and restarts its accumulators.
struct Breaks {
  int count;
  int step;  // the distance between breaks, in 1/kTileParts of a tile
  int due;   // the distance to the first break, which is rounded down to a whole tile
};

// One block's share of a split.
struct Split : Destination {
  KeyRun runs[kSources];  // the same for all the blocks of a worker
  Visibility visibility;
  Breaks breaks;

  // Indexing `runs` with a variable would force the whole Split out of registers.
  MLA_INLINE KeyRun run(int source) const { return source == 0 ? runs[0] : runs[1]; }

  MLA_INLINE bool has_keys() const { return !runs[0].empty() || !runs[1].empty(); }

  // The lists of a sparse call hold no hidden key, so there a row sees every entry.
  MLA_INLINE RowView view(const Problem& p, int row) const {
    return p.queries.sparse() ? RowView{{0, kMaxKeys}, 0}
                              : visibility.view(p.mask, block.token(p, row));
  }

  // Returns the positions of a dense call that need no mask, because every row sees all keys that
  // are present there.
  MLA_INLINE Span unmasked(const Problem& p) const {
    if (!p.mask.hides_any()) return {0, INT32_MAX};
    const int begin = visibility.begin(p.mask, block.token(p, block.rows));
    const int end = visibility.unbroken_end(p.mask, block.token(p, 0));
    return {begin > runs[0].wanted.begin ? begin : 0, end < runs[0].end ? end : INT32_MAX};
  }

  // Returns a run that starts at `key`, for reading the tile there. With block lists, the result
  // counts positions instead of entries, and may be empty.
  MLA_INLINE KeyRun from(const Problem& p, KeyRun run, int key) const {
    run.begin = key;
    if (p.queries.listing != Listing::kBlocks || run.empty()) return run;
    const Span keys = p.blocks.positions(block.request, run.list[key / kBlockTokens], run.first,
                                         run.wanted, p.faults);
    return {nullptr, run.pages, keys.begin + key % kBlockTokens, keys.end, run.wanted, run.first};
  }

  // Returns which row of the bias a query row has. Rows past the last count as the last.
  MLA_INLINE RowIndex bias_row(const Problem& p, int row) const {
    RowIndex at = block.locate(p, min(row, block.rows - 1));
    at.token -= visibility.first_token;
    return at;
  }

  // Adds the bias of a row and a key position to a logit in base 2.
  MLA_INLINE float add_bias(const Problem& p, float logit2, int row, int position) const {
    const RowIndex at = bias_row(p, row);
    return p.bias.add_to(logit2, at, position - visibility.keys.begin, p.faults);
  }
};

}  // namespace mla
