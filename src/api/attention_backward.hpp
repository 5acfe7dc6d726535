// Attention's backward pass as a part of a call: its shape and its workspace.
#pragma once

#include "kernels/ops/backward/attention.hpp"
#include "src/api/workspace.hpp"
#include "src/core/context.hpp"
#include "src/core/kernel_table.hpp"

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
  // The layout may change the kernel, so there is room for any of the platform's.
  int64_t scratch_bytes = 0;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.serves<AttentionBackward>() || !context.unavailable(kernel).empty()) continue;
    if (const auto own_bytes = kernel.on<AttentionBackward>().scratch_bytes)
      scratch_bytes = max(scratch_bytes, static_cast<int64_t>(own_bytes(b)));
  }
  arrays.take(b.scratch, context.device().properties().compute_units, scratch_bytes);
  arrays.take(b.rows, b.p.queries.tokens, b.p.heads());
  arrays.take(b.factors, b.p.queries.tokens, b.p.heads());
  arrays.take(b.sums.words, b.sums.rows(), b.sums.row_words());
}

}  // namespace mla::api
