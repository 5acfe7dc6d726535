// Which keys a query sees.
#pragma once

#include "kernels/common/base.hpp"

namespace mla {

enum class Mask : int32_t { kNone, kCausal };

// A mask applied to one request: query i sees the keys before end(i).
struct Visibility {
  int first_end;
  int step;

  MLA_INLINE static Visibility of(Mask mask, int q_len, int kv_len) {
    return mask == Mask::kCausal ? Visibility{kv_len - q_len + 1, 1} : Visibility{kv_len, 0};
  }

  MLA_INLINE int end(int query) const { return greater(first_end + query * step, 0); }
};

}  // namespace mla
