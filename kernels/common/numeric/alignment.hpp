// Whether the rows of a caller's buffer can be moved in whole chunks.
#pragma once

#include "kernels/common/numeric/tensors.hpp"

namespace mla {

// Whether every row starts on a multiple of `bytes`.
inline bool is_aligned(const Tensor& t, int bytes = kChunkBytes) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(t.data) | t.outer_stride | t.token_stride | t.head_stride;
  return bits % bytes == 0;
}

inline bool is_aligned(const TensorParts& t) {
  return t.rope_col % kChunkValues == 0 && is_aligned(t.latent) && is_aligned(t.rope);
}

}  // namespace mla
