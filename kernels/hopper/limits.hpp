// The widths that the Hopper kernels for caches accept.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/sm90/tile.hpp"

namespace mla::gpu::hopper {

// Whether `holds` is true of the column at which Q and each cache start a separate RoPE part.
bool all_rope_cols(const Problem& p, auto holds) {
  const int second = p.source_count > 1 ? p.sources[1].rows.rope_col : p.d_qk;
  return std::ranges::all_of(std::array{p.q.rope_col, p.sources[0].rows.rope_col, second},
                             [&](int col) { return col == p.d_qk || holds(col); });
}

// Whether the call has the widths for which the kernels that read caches are compiled: 576/512 or
// 512/512, with any separate RoPE part 64 wide. Other widths are padded with zeros in smem.
inline bool has_full_widths(const Problem& p) {
  return p.d_v == kMaxDv && (p.d_qk == kMaxDqk || p.d_qk == kMaxDv) &&
         all_rope_cols(p, [&](int col) { return col == p.d_qk - kAtomCols; });
}

// Returns the columns of a 16-bit key that go into the halves of a padded tile, or 0 if the key
// does not fit one. They are whole atoms and include V. The rest go into the RoPE atom.
inline int padded_latent_cols(const Problem& p) {
  for (int cols = p.d_qk / kAtomCols * kAtomCols; cols >= max(p.d_v, p.d_qk - kAtomCols);
       cols -= kAtomCols) {
    const bool leaves_rope_empty = cols == p.d_qk && cols - kAtomCols >= p.d_v;
    if (!leaves_rope_empty && all_rope_cols(p, [&](int col) { return col == cols; })) return cols;
  }
  return 0;
}

}  // namespace mla::gpu::hopper
