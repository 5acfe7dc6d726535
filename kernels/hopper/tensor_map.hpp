// How TMA sees a paged 16-bit cache.
#pragma once

#include <cuda.h>

#include <string>

#include "kernels/common/problem.hpp"

namespace mla::hopper {

// The axes are (column, row in band, atom, band in page, page), and a box is one warp's rows of a
// part. TMA has no sixth axis, so a KV head is an offset along the first.
struct CacheMaps {
  CUtensorMap halves;
  CUtensorMap rope;
  uint64_t policy;  // for L2
  int head_cols;    // from one KV head to the next
  int rope_head_cols;
  bool usable;  // false if TMA cannot fetch from this cache
};

// Finds the driver's encoder. Returns why it is missing, or "".
std::string load_map_encoder();

CacheMaps map_cache(const Problem& problem);

}  // namespace mla::hopper
