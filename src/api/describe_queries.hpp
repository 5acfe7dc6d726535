// Checks of a batch's query tokens, for every call that takes them uniform or ragged.
#pragma once

#include "kernels/common/attention/queries.hpp"
#include "src/api/layout.hpp"

namespace mla::api {

// Reads q_len, q_offsets and q_tokens of any argument struct whose batch and heads are in range.
template <class Args>
Queries read_query_lengths(const Args& args) {
  Queries queries;
  queries.offsets = args.q_offsets;
  const int max_tokens = kMaxRows / args.heads;
  if (args.q_offsets != nullptr) {
    require_zero("q_len", args.q_len, " when q_offsets is set");
    // Zero is far more often a forgotten field than a batch with no queries.
    const int tokens = require_range("q_tokens", args.q_tokens, args.batch > 0 ? 1 : 0, max_tokens);
    queries.tokens = args.batch > 0 ? tokens : 0;
    return queries;
  }
  require_range("batch", args.batch, 0, max_tokens);
  queries.q_len =
      require_range("q_len", or_default(args.q_len, 1), 1, max_tokens / std::max(args.batch, 1));
  queries.tokens = args.batch * queries.q_len;
  if (args.q_tokens != 0 && args.q_tokens != queries.tokens) {
    reject("q_tokens is {}; without q_offsets it must be 0 or batch * q_len, which is {}",
           args.q_tokens, queries.tokens);
  }
  return queries;
}

// Of buffers with a row for each query token and head.
struct TokenLayouts {
  const Queries& queries;
  int batch;
  int heads;

  Layout of(Field field, Field strides_field, const void* data, const mla_strides& strides,
            int width, int element_bytes, bool is_output = false) const {
    const bool is_ragged = queries.offsets != nullptr;
    if (is_ragged && strides.request != 0) {
      reject("{}.request is {}; it must be 0 when q_offsets is set", strides_field,
             strides.request);
    }
    return {field,
            strides_field,
            "request",
            data,
            {strides.request, strides.token, strides.head},
            {is_ragged ? 1 : batch, is_ragged ? queries.tokens : queries.q_len, heads},
            width,
            element_bytes,
            is_output};
  }
};

}  // namespace mla::api
