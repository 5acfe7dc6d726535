// The TMA tensor maps of paged caches and of keys in no cache.
#pragma once

#include <cuda.h>

#include <string>

#include "kernels/common/attention/problem.hpp"

namespace mla::gpu::hopper {

// The maps of a 16-bit cache. The axes are (column, row in band, atom, band in page, page), and a
// box is one warp's rows of a tile part. TMA has no sixth axis, so a KV head is an offset along the
// first.
struct CacheMaps {
  CUtensorMap halves;
  CUtensorMap rope;
  uint64_t policy;  // the L2 cache policy
  int head_cols;    // the columns from one KV head to the next
  int rope_head_cols;
  int latent_cols;  // the columns of a key in the two halves of a tile; the rest are its RoPE part
  int half_atoms;   // the 64-column atoms in each of those halves
  bool has_prologue_keys;  // the first tile is loaded in the prologue
  bool prefetches;         // a tile's right half is prefetched to L2 while it waits for smem
  bool usable;             // false if TMA cannot fetch from this cache
};

// The map of a quantized cache. The axes are (word, token in page, KV head, page, unused), and a
// box is one warp's rows. A box is wider than a row, which pads the rows to the pitch of a tile.
struct QuantizedMap {
  CUtensorMap map;
  uint64_t policy;  // the L2 cache policy
  bool usable;
  bool has_prologue_keys;  // the first tiles are prefetched to L2 in the prologue

  // What the producer copies of each key, for each of the call's caches.
  struct Layout {
    int bytes;           // the bytes of the row in its first buffer
    int trailing_bytes;  // the bytes of its scales that follow the page's rows
  } layouts[2];
};

// The map of Q, K or V in no cache. The axes are (column, row, first token, head, request), and a
// box is 64 rows of an atom. The second and third axes both step by one token, so a box can take
// any number of tokens from anywhere as its last rows. The rows before them have negative
// coordinates, and TMA fills those with zeros.
struct RowMap {
  CUtensorMap map;
  int head_step;  // 0 or 1, for an axis that may be broadcast
  int request_step;
};

// The maps of Q or K. If either stores its RoPE part apart, both have theirs in a tile's last atom.
struct RowMaps {
  RowMap main;
  RowMap last;   // of that atom
  int last_col;  // the column of `last` at which the atom starts
};

inline constexpr int kBoxRows = 64;

struct RowExtents {
  int requests;
  int tokens;
  int heads;
  int cols;
};

// The extents of a call's queries and of its keys, if they have `cols` columns.
RowExtents query_extents(const Problem& p, int cols);
RowExtents key_extents(const Problem& p, int cols);

// Whether map_rows can describe a tensor, or all of a call's queries, keys and values.
bool can_map_rows(const Tensor& tensor);
bool can_map_rows(const Problem& p);

// Whether a tile of `tile_cols` columns holds the call's queries and keys.
bool holds_keys(const Problem& p, int tile_cols);

RowMap map_rows(const Tensor& tensor, RowExtents extents);
RowMaps map_rows(const Problem& p, const TensorParts& tensor, RowExtents extents, int tile_cols);

// The last two arguments describe a tile, which may be wider than the keys.
CacheMaps map_cache(const Problem& problem, int latent_cols, int half_atoms, bool has_rope_atom);
QuantizedMap map_quantized_cache(const Problem& problem, int pitch);

}  // namespace mla::gpu::hopper
