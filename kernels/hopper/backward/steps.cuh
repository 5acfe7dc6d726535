// The small steps around the passes of hopper_backward, for ForEachItem.
#pragma once

#include "kernels/hopper/backward/pipeline.cuh"

namespace mla::gpu::hopper::backward {

// A row of the arrays of keys, which counts through all requests.
struct KeyRow {
  MLA_DEVICE KeyRow(const AttentionBackward& b, int64_t index) {
    const PagedKeys& pages = b.p.sources[0].pages;
    const Cell cell(index, b.kv_heads());
    position = static_cast<int>(cell.row);
    const Queries rooms{
        .offsets = pages.offsets, .q_len = pages.table_len, .tokens = pages.table_len};
    request = rooms.owner_of(position, b.p.batch);
    at = {pages.page_size.quotient(position), pages.page_size.remainder(position), cell.col};
    if (request < 0) return;
    const KeyRange keys = pages.of(request, b.p.faults);
    if (position < keys.first || position >= keys.end) request = -1;
  }

  int request;  // negative if the row is no request's key
  int position;
  RowIndex at;
};

// Clears the counters, and the gradients of the keys that belong to no work item.
struct ClearUnusedKeys {
  AttentionBackward b;

  int64_t count() const { return max<int64_t>(b.sums.slots * b.kv_heads(), 1); }

  MLA_DEVICE void operator()(int64_t index) const {
    if (index == 0) *reinterpret_cast<Counters*>(b.scratch) = {};
    if (b.sums.slots == 0) return;
    const KeyRow key(b, index);
    if (key.request >= 0 && b.p.queries.tokens > 0) return;
    for (const KeySums::Part part : {KeySums::kKey, KeySums::kValue}) {
      auto* chunks = reinterpret_cast<Chunk*>(b.d_keys[part].row(key.at));
      for (int i = 0; i * kChunkValues < (part == KeySums::kKey ? b.p.d_qk : b.p.d_v); ++i)
        chunks[i] = {};
    }
  }
};

// Rounds the sums of the one-pass mode into d_q. An item is 16 columns of a row.
struct StoreQueryGradients {
  AttentionBackward b;
  RowOrder order;
  FloatSums sums;

  int64_t count() const { return int64_t{order.count} * sums.atoms * kAtomSteps; }

  MLA_DEVICE void operator()(int64_t index) const {
    const Problem& p = b.p;
    const auto [row, step] = Cell(index, sums.atoms * kAtomSteps);
    const int token = order.token(static_cast<int>(row));
    if (p.queries.owner_of(token, p.batch) < 0) return;
    const RowIndex at = order.locate(static_cast<int>(row));
    const int atom = step / kAtomSteps;
    const int main_cols = main_key_cols(p, sums.atoms * kAtomCols);
    const bool is_last = atom == sums.atoms - 1;
    const int col = (is_last ? main_cols : atom * kAtomCols) + step % kAtomSteps * kMmaDepth;
    if (!sums.store(query_sums_row(p, token, at.head), atom, step % kAtomSteps, p.scale_log2 * kLn2,
                    b.d_q.row(at) + col * kValueBytes, (is_last ? p.d_qk : main_cols) - col))
      reinterpret_cast<Counters*>(b.scratch)->has_nan = 1;
  }
};

}  // namespace mla::gpu::hopper::backward
