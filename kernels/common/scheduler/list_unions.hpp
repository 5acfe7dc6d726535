// Unions of lists: how a sparse call with few heads uses the overlap of neighbouring queries'
// lists.
//
// Such a call is bound by gathering its keys, and its heads fill only a part of a tile's rows. So
// a few consecutive queries of a request share a block, and the union of their lists, in which a
// mask hides from each query the keys that it did not list. Each shared key is then read once.
//
// That is slower if the lists share little, which only the device knows. So a first launch unites
// a sample of the lists, and a second compares the two costs. It unites all the lists if that
// pays. Attention is then launched both ways, and one of the two launches does nothing.
#pragma once

#include "kernels/common/scheduler/plan.hpp"

namespace mla {

inline constexpr int kMaxUnionLog2 = 3;
inline constexpr int kUnionSamples = 64;

// The entries that the lists of one union have together, each padded to a power of two.
inline constexpr int kMaxUnionKeys = 8192;
inline constexpr int kMinListSize = 512;

MLA_INLINE int padded_list_log2(int topk) {
  int log2 = 0;
  while (1 << log2 < max(topk, +kMinListSize)) ++log2;
  return log2;
}

// The tiles of each sample, apart and united, and which of the two launches of attention runs.
struct UnionVerdict {
  struct Tiles {
    int apart;
    int united;
  } samples[kUnionSamples][kSources];
  int wants_unions;
  int wants_lists;
};

// A call as the caller gave it, and the arrays of its unions in the workspace.
struct ListUnions {
  Problem given;
  int union_log2;
  float tile_cost;  // see UnionSteps
  // For each cache: [tokens, topk] slots, where a union takes the rows of its queries, and [tokens]
  // lengths, each that of its query's union.
  int32_t* slots[kSources];
  int32_t* lengths[kSources];
  UnionMembers members;
  UnionVerdict* verdict;
};

}  // namespace mla
