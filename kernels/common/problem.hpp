// One validated attention call. It is passed to kernels by value.
#pragma once

#include "kernels/common/key_source.hpp"
#include "kernels/common/mask.hpp"
#include "kernels/common/queries.hpp"

namespace mla {

struct Problem {
  int batch = 0;
  Divisor kv_heads;
  int d_qk = 0;
  int d_v = 0;
  Format format = Format::kBf16;  // of the output and the arithmetic, so 16-bit
  Rounding rounding = Rounding::kNearestEven;
  Mask mask = Mask::kNone;
  float scale_log2 = 0;  // softmax_scale * log2(e)
  bool aligned = false;  // every row of q, the caches and out is whole, aligned 16-byte chunks

  Queries queries;
  CodedTensor q;
  KeySource sources[kSources];  // an unused second one selects nothing
  int source_count = 1;
  const float* sinks = nullptr;
  Tensor out;
  Tensor lse;  // in these two, data is null if not wanted
  Tensor max_logits;
  FaultFlags faults;

  // Of a matrix of queries. Ragged lengths are on the device, so this takes their mean.
  int typical_rows() const {
    return queries.rows({0, ceil_div(queries.tokens, greater(batch, 1))});
  }

  bool is_all_16_bit() const {
    return is_16_bit(q.format) && is_16_bit(sources[0].rows.format) &&
           is_16_bit(sources[1].rows.format);
  }
};

}  // namespace mla
