// How TMA sees a paged 16-bit cache.
#pragma once

#include <cuda.h>

#include <string>

#include "kernels/common/problem.hpp"

namespace mla::hopper {

// The axes are (column in atom, token, atom, KV head, page), and a box is one band of a part.
struct CacheMaps {
  CUtensorMap halves;
  CUtensorMap rope;
  uint64_t policy;  // for L2
  bool usable;      // false if TMA cannot fetch bands from this cache
  int tune;
};

// Finds the driver's encoder. Returns why it is missing, or "".
std::string load_map_encoder();

CacheMaps map_cache(const Problem& problem);

}  // namespace mla::hopper
