#include "src/core/schedule.hpp"

#include <algorithm>

#include "kernels/common/scheduler/fixed_splits.hpp"

namespace mla {
namespace {

// Returns the blocks that the rows of a typical request fill.
//
// The lengths of a ragged call are on the device. In a decode, their mean says little: it also
// counts the prompts among the requests and the unused room in the buffers, and every block beyond
// a request's rows idles. So a worker then takes the rows of one token, or two blocks if every
// request may well have a few tokens, and a request with more rows becomes more work items.
int typical_row_blocks(const Problem& p, int block_rows) {
  constexpr int kFewTokens = 4;
  constexpr int kMaxDraftTokens = 16;
  const int by_mean = ceil_div(p.typical_rows(), block_rows);
  if (p.queries.offsets == nullptr || p.is_prefill || p.prefix.pass == Pass::kPrefixes ||
      p.queries.listing != Listing::kNone || p.batch <= 1)
    return by_mean;
  const int tokens = p.queries.tokens;
  const bool may_be_even =
      ceil_div(tokens, p.batch) <= (tokens % p.batch == 0 ? kMaxDraftTokens : kFewTokens);
  return std::min(by_mean,
                  std::max(ceil_div(p.queries.rows({0, 1}), block_rows), may_be_even ? 2 : 1));
}

// A worker covers all of a request's rows if it can, since each further row group reads the keys
// again. With more rows than that the call is compute-bound, and what counts is leaving no block
// idle.
int choose_blocks_per_worker(const Problem& p, const Tiling& tiling) {
  constexpr int kAmpleBlocks = 4;
  const int row_blocks = typical_row_blocks(p, tiling.block_rows);
  const int largest = std::min(tiling.max_blocks_per_worker, tiling.blocks);
  const int least = std::clamp(largest / 2, 1, kAmpleBlocks);
  if (row_blocks <= least) return std::max(row_blocks, 1);

  const auto busy_blocks = [&](int blocks_per_worker) {
    const int workers = tiling.blocks / blocks_per_worker;
    return static_cast<double>(workers) * row_blocks / ceil_div(row_blocks, blocks_per_worker);
  };
  int best = least;
  for (int blocks_per_worker = best + 1; blocks_per_worker <= std::min(largest, row_blocks);
       ++blocks_per_worker) {
    if (busy_blocks(blocks_per_worker) > busy_blocks(best)) best = blocks_per_worker;
  }
  return best;
}

}  // namespace

Tiling tiling_of(const Context& context, const Kernel& kernel, const Problem& problem) {
  Tiling tiling = kernel.on().tiling(problem, context.device());
  tiling.blocks = std::min(tiling.blocks, kPlanBoundaries);
  // The queries of a union share one block.
  if (problem.queries.union_log2 > 0) tiling.block_rows = kernel.on().unions->rows;
  return tiling;
}

Schedule make_schedule(const Problem& p, const Tiling& tiling, void* plan) {
  Schedule s;
  s.blocks_per_worker = choose_blocks_per_worker(p, tiling);
  s.workers = tiling.blocks / s.blocks_per_worker;
  s.block_rows = tiling.block_rows;
  s.group_rows = Divisor(s.blocks_per_worker * s.block_rows);
  s.matrix_groups = Divisor(ceil_div(p.queries.rows({0, 1}), s.group_rows.value()));
  s.work_item_cost = tiling.work_item_cost;
  s.spare_workers = tiling.spare_blocks / s.blocks_per_worker;
  s.boundaries =
      static_cast<SplitBoundary*>(plan) + (p.prefix.pass == Pass::kPrefixes ? kPlanBoundaries : 0);
  s.end_request = p.batch;
  s.is_plain = p.needs_only_plain();
  s.is_simple = p.needs_only_simple();
  s.slot_rows = std::min(s.group_rows.value(), p.max_rows());
  return s;
}

WorkspaceLayout::WorkspaceLayout(const Problem& problem, const Tiling& tiling) {
  // There are two slots for each worker, so this many rows suffice however blocks are grouped into
  // workers.
  size_t rows = size_t{2} * tiling.blocks * std::max(tiling.block_rows, tiling.max_rows);
  if (problem.invariant)
    rows = std::max(rows, size_t{kRequestPartials} * std::min(problem.batch, kLaunchRequests));
  partial_max = partials + round_up(rows * tiling.partial_bytes, kAlignment);
  scratch = partial_max + round_up(rows * sizeof(float), kAlignment);
  end = scratch + round_up(tiling.blocks * tiling.scratch_bytes, kAlignment);
}

}  // namespace mla
