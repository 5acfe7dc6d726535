// One validated attention call. It is passed to kernels by value.
#pragma once

#include "kernels/common/mask.hpp"
#include "kernels/common/paged_keys.hpp"
#include "kernels/common/queries.hpp"

namespace mla {

struct Problem {
  int batch = 0;
  Divisor kv_heads;
  int d_qk = 0;
  int d_v = 0;
  Format format = Format::kBf16;
  Mask mask = Mask::kNone;
  float scale_log2 = 0;  // softmax_scale * log2(e)
  bool aligned = false;  // every row of q, cache and out is whole, aligned 16-byte chunks

  Queries queries;
  PagedKeys keys;
  SplitTensor q;
  SplitTensor cache;
  Tensor out;
  Tensor lse;  // data is null if not wanted
  FaultFlags faults;
};

}  // namespace mla
