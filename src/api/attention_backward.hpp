// Attention's backward pass as a part of a call: its shape and its workspace.
#pragma once

#include "kernels/ops/backward/attention.hpp"
#include "src/api/workspace.hpp"
#include "src/core/context.hpp"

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
      kAmpleWords / (sums.width + 1) / max<int64_t>(sums.slots, 1), 1, b.kv_heads()));
  return b;
}

inline void place_backward(const Context& context, AttentionBackward& b, WorkspaceArrays& arrays) {
  const auto scratch_bytes =
      static_cast<int64_t>(context.select(b).on<AttentionBackward>().scratch_bytes);
  arrays.take(b.scratch, context.device().properties().compute_units, scratch_bytes);
  arrays.take(b.rows, b.p.queries.tokens, b.p.heads());
  arrays.take(b.sums.words, b.sums.rows(), b.sums.width + 1);
}

}  // namespace mla::api
