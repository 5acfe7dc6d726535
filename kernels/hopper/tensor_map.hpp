// How TMA sees a paged cache, and packed rows.
#pragma once

#include <cuda.h>

#include <string>

#include "kernels/common/attention/problem.hpp"

namespace mla::gpu::hopper {

// The axes are (column, row in band, atom, band in page, page), and a box is one warp's rows of a
// part. TMA has no sixth axis, so a KV head is an offset along the first.
struct CacheMaps {
  CUtensorMap halves;
  CUtensorMap rope;
  uint64_t policy;  // for L2
  int head_cols;    // from one KV head to the next
  int rope_head_cols;
  bool has_prologue_keys;  // the first tile is fetched ahead of the walk
  bool prefetches;         // a tile's right half, while it waits for room
  bool usable;             // false if TMA cannot fetch from this cache
};

// Of a quantized cache. The axes are (word, token in page, KV head, page, none), and a box is one
// warp's rows. It is wider than a row, which pads them to the pitch of a tile.
struct QuantizedMap {
  CUtensorMap map;
  uint64_t policy;  // for L2
  bool usable;
  bool has_prologue_keys;  // the first tiles go to L2 ahead of the walk
};

// The axes are (column, row, first token, head, request), and a box is 64 rows of an atom. The
// second and third both step by a token, so a box can take any number of tokens from anywhere, as
// its last rows. Those before have negative coordinates, and TMA fills them with zeros.
struct RowMap {
  CUtensorMap map;
  int head_step;  // 0 or 1, for an axis that may be broadcast
  int request_step;
};

inline constexpr int kBoxRows = 64;

struct RowExtents {
  int requests;
  int tokens;
  int heads;
  int cols;
};

// Whether map_rows can describe a tensor.
bool can_map_rows(const Tensor& tensor);
RowMap map_rows(const Tensor& tensor, RowExtents extents);

CacheMaps map_cache(const Problem& problem);
QuantizedMap map_quantized_cache(const Problem& problem, int pitch);

}  // namespace mla::gpu::hopper
