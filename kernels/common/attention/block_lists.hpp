// The lists of a block-sparse call. Each entry names a block of up to 64 consecutive keys.
#pragma once

#include "kernels/common/attention/key_source.hpp"

namespace mla {

struct BlockLists {
  const int32_t* indices = nullptr;
  const int32_t* counts = nullptr;  // null if every list is full
  const int32_t* sizes = nullptr;   // null if every block is full
  int64_t sizes_stride = 0;
  int heads = 0;
  int q_blocks = 0;
  int list_size = 0;
  int kv_blocks = 0;

  struct List {
    const int32_t* entries;
    int count;
  };

  MLA_INLINE List list(int request, int head, int q_block, FaultFlags faults) const {
    if (q_block >= q_blocks) {
      faults.raise(Fault::kExtent);
      return {indices, 0};
    }
    const int64_t index = (int64_t{request} * heads + head) * q_blocks + q_block;
    const int given = counts != nullptr ? counts[index] : list_size;
    if (given < 0 || given > list_size) faults.raise(Fault::kKvLength);
    return {indices + index * list_size, clamp(given, 0, list_size)};
  }

  // Returns the valid positions of a block, for a request whose keys start at position `first`. The
  // span stops at the end of `wanted`, and is empty if it does not overlap `wanted`.
  MLA_INLINE Span positions(int request, int block, int first, Span wanted,
                            FaultFlags faults) const {
    if (block < 0 || block >= min(kv_blocks, ceil_div(wanted.end - first, kBlockTokens))) return {};
    const int size = sizes != nullptr ? sizes[request * sizes_stride + block] : kBlockTokens;
    if (size < 0 || size > kBlockTokens) faults.raise(Fault::kKvLength);
    const int begin = first + block * kBlockTokens;
    const int end = min(begin + clamp(size, 0, kBlockTokens), wanted.end);
    return end > max(begin, wanted.begin) ? Span{begin, end} : Span{};
  }
};

}  // namespace mla
