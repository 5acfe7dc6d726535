// The shapes that the Hopper kernels accept. Each function returns why it declines a call, or null.
#pragma once

#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/sm90/tile.hpp"

namespace mla::gpu::hopper {

inline const char* rope_limits(const Problem& p) {
  const int second_rope_col = p.source_count > 1 ? p.sources[1].rows.rope_col : p.d_qk;
  for (const int rope_col : {p.q.rope_col, p.sources[0].rows.rope_col, second_rope_col}) {
    if (rope_col != p.d_qk && rope_col != p.d_qk - kAtomCols)
      return "a separate RoPE part is not 64 wide";
  }
  return nullptr;
}

// The limits of the kernels that read caches.
inline const char* latent_limits(const Problem& p) {
  if (p.d_v != kMaxDv || (p.d_qk != kMaxDqk && p.d_qk != kMaxDv))
    return "d_qk/d_v is not 576/512 or 512/512";
  return rope_limits(p);
}

}  // namespace mla::gpu::hopper
