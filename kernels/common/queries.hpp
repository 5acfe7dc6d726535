// Which queries a request has. For one KV head they form a matrix, token-major, whose row r is
// query r / heads_per_kv with the (r % heads_per_kv)th head of that KV head. Where lists choose the
// keys, only the queries that share a list form a matrix.
#pragma once

#include "kernels/common/faults.hpp"
#include "kernels/common/tensors.hpp"

namespace mla {

// What the entries of a call's lists name.
enum class Listing : int32_t { kNone, kKeys, kBlocks };

// Of queries and of keys, in block lists.
inline constexpr int kBlockTokens = 64;

struct QueryRange {
  int first_token;
  int count;
};

struct Queries {
  const int32_t* offsets = nullptr;  // null when uniform
  int q_len = 0;                     // when uniform
  int tokens = 0;                    // in the whole batch
  Divisor heads_per_kv;
  Listing listing = Listing::kNone;

  MLA_INLINE bool sparse() const { return listing == Listing::kKeys; }

  MLA_INLINE QueryRange of(int request, FaultFlags faults) const {
    if (offsets == nullptr) return {0, q_len};
    const int begin = offsets[request];
    const int end = offsets[request + 1];
    if (begin < 0 || end < begin || end > tokens) {
      faults.raise(Fault::kQOffsets);
      return {0, 0};
    }
    return {begin, end - begin};
  }

  // In each matrix but the last.
  MLA_INLINE int matrix_tokens(QueryRange range) const {
    if (listing == Listing::kNone) return range.count;
    return sparse() ? 1 : kBlockTokens;
  }

  MLA_INLINE int matrices(QueryRange range) const {
    if (listing == Listing::kNone) return 1;
    return sparse() ? range.count : ceil_div(range.count, kBlockTokens);
  }

  MLA_INLINE int rows(QueryRange range) const {
    return matrix_tokens(range) * heads_per_kv.value();
  }

  MLA_INLINE RowIndex locate(int request, int first_token, int kv_head, int row) const {
    return {request, first_token + heads_per_kv.quotient(row),
            kv_head * heads_per_kv.value() + heads_per_kv.remainder(row)};
  }
};

}  // namespace mla
