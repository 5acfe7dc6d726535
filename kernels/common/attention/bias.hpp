// An additive bias on the logits.
#pragma once

#include <cfloat>

#include "kernels/common/numeric/formats.hpp"
#include "src/runtime/faults.hpp"

namespace mla {

struct Bias {
  Tensor values;
  Code code = Code::kFloat;
  int q_len = 0;   // kMaxKeys if one row serves all queries
  int kv_len = 0;  // 0 if the call has no bias

  MLA_INLINE bool exists() const { return kv_len > 0; }

  // Adds the bias to a logit in base 2. `at` and `key` count from the request's first query and
  // key.
  MLA_INLINE float add_to(float logit2, RowIndex at, int key, FaultFlags faults) const {
    if (at.token >= q_len || key >= kv_len) {
      faults.raise(Fault::kExtent);
      return logit2;
    }
    const float bias = read_plain(values.row(at), key, code);
    return bias == -kInfinity ? bias : add_finite(logit2, bias);
  }

  MLA_INLINE static float add_finite(float logit2, float bias) {
    // Frameworks hide keys with the lowest float, which must not overflow.
    const float sum = logit2 + bias * kLog2e;
    return sum < -FLT_MAX ? -FLT_MAX : sum;
  }
};

}  // namespace mla
