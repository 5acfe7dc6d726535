// Merging the states that an attention call has left in its workspace into the call's results.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/ops/merge/merge.hpp"

namespace mla {

// Returns a tensor with a row of `row_bytes` for each of the call's tokens and heads.
inline Tensor packed_rows(const Problem& p, char* data, int64_t row_bytes) {
  return {data, row_bytes * p.heads() * p.queries.q_len, row_bytes * p.heads(), row_bytes};
}

// `max_logits` are those of the states, in the layout of their LSE.
inline StateMerge merge_into_results(const Problem& p, const States& states,
                                     const char* max_logits) {
  const bool is_ragged = p.queries.offsets != nullptr;
  StateMerge m;
  m.rows = p.queries.tokens * p.heads();
  m.d_v = p.d_v;
  m.heads = Divisor(p.heads());
  m.q_len = Divisor(is_ragged ? p.queries.tokens : p.queries.q_len);
  m.row_chunks = Divisor(ceil_div(p.d_v, kChunkValues));
  m.aligned = p.aligned;
  m.rounding = p.rounding;
  m.sinks = p.sinks;
  m.empty_lse_is_positive = p.empty_lse_is_positive;
  m.result = {.out = p.out, .lse = p.lse, .code = p.out_code()};
  m.queries = p.queries;
  m.batch = p.batch;
  m.input_max = max_logits;
  m.max_logits = p.max_logits;
  m.input_count = 1;
  m.inputs[0] = states;
  return m;
}

}  // namespace mla
