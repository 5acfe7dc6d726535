// What the host can tell of a call's size for its launch heuristics, without the lengths on the
// device.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla::gpu::hopper {

inline constexpr int kMaxBlocksPerWorker = 16;

// Upper bound on a work item's KV tiles. 0 if unknown, or if the call is batch-invariant and must
// not depend on it.
inline int max_tiles(const Problem& p) {
  if (p.invariant || p.prefix.pass != Pass::kOnly) return 0;
  if (p.queries.sparse())
    return ceil_div(p.sources[0].selection.topk + p.sources[1].selection.topk, kTileKeys);
  const PagedKeys& pages = p.sources[0].pages;
  const int64_t keys = int64_t{pages.table_len} * pages.page_size.value();
  return ceil_div(static_cast<int>(min<int64_t>(keys, kMaxKeys)), kTileKeys);
}

// Number of row tiles in the batch, with `rows` rows per tile. At least 1.
inline int64_t count_row_blocks(const Problem& p, int rows) {
  const int64_t matrices = p.queries.sparse() ? p.queries.tokens : p.batch;
  return max<int64_t>(matrices * p.kv_heads.value() * ceil_div(p.typical_rows(), rows), 1);
}

}  // namespace mla::gpu::hopper
