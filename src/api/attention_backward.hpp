// Attention's backward pass as a part of a call: its shape and its workspace.
#pragma once

#include "kernels/ops/backward/attention.hpp"
#include "src/api/workspace.hpp"
#include "src/core/attend.hpp"

namespace mla::api {

// Returns the backward pass of a call, without its arrays.
inline AttentionBackward backward_of(const Problem& forward) {
  AttentionBackward b;
  b.p = forward;
  b.p.invariant = false;  // no backward kernel splits a row's keys
  b.p.prefix = {};
  const PagedKeys& pages = forward.sources[0].pages;
  KeySums& sums = b.sums;
  sums.value_col = forward.has_cache() ? 0 : forward.d_qk;
  sums.width = max(forward.d_qk, sums.value_col + forward.d_v);
  sums.page_size = pages.page_size.value();
  sums.slots = int64_t{pages.num_pages} * (forward.has_cache() ? sums.page_size : pages.table_len);
  constexpr int64_t kAmpleWords = 32 << 20;
  sums.heads = static_cast<int>(clamp<int64_t>(
      kAmpleWords / sums.row_words() / max<int64_t>(sums.slots, 1), 1, b.kv_heads()));
  return b;
}

inline void place_backward(const Context& context, AttentionBackward& b, WorkspaceArrays& arrays) {
  arrays.take(b.scratch, static_cast<int64_t>(scratch_bytes(context, b)));
  arrays.take(b.rows, b.p.queries.tokens, b.p.heads());
  arrays.take(b.factors, b.p.queries.tokens, b.p.heads());
  arrays.take(b.sums.words, b.sums.rows(), b.sums.row_words());
}

}  // namespace mla::api
