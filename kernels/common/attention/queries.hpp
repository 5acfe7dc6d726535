// Which queries a request has. For one KV head they form a matrix, token-major, whose row r is
// query r / heads_per_kv with the (r % heads_per_kv)th head of that KV head. Where lists choose the
// keys, only the queries that share a list form a matrix.
#pragma once

#include "kernels/common/numeric/tensors.hpp"
#include "src/runtime/faults.hpp"

namespace mla {

// What the entries of a call's index lists name, if it has any.
enum class Listing : int32_t { kNone, kKeys, kBlocks };

// The tokens in one block of queries or of keys, in a block-sparse call.
inline constexpr int kBlockTokens = 64;

struct QueryRange {
  int first_token;
  int count;
};

struct Queries {
  const int32_t* offsets = nullptr;  // null if every request has q_len queries
  int q_len = 0;                     // the queries of each request, if `offsets` is null
  int tokens = 0;                    // the queries of the whole batch
  Divisor heads_per_kv;
  Listing listing = Listing::kNone;
  // With lists of keys, 2^union_log2 consecutive queries share one: see list_unions.hpp.
  int union_log2 = 0;

  MLA_INLINE bool sparse() const { return listing == Listing::kKeys; }

  MLA_INLINE QueryRange of(int request, FaultFlags faults) const {
    if (offsets == nullptr) return {0, q_len};
    const int begin = offsets[request];
    const int end = offsets[request + 1];
    if (!is_range(begin, end)) {
      faults.raise(Fault::kQOffsets);
      return {0, 0};
    }
    return {begin, end - begin};
  }

  // Returns the request that owns a query token, or -1. The binary search skips requests with
  // invalid offsets, so that they cannot hide a valid request.
  MLA_INLINE int owner_of(int token, int batch) const {
    if (offsets == nullptr) return token / q_len;
    for (int low = 0, high = batch; low < high;) {
      const int middle = (low + high) / 2;
      int request = middle;
      while (request < high && !is_range(offsets[request], offsets[request + 1])) ++request;
      if (request == high || token < offsets[request]) {
        high = middle;
      } else if (token >= offsets[request + 1]) {
        low = request + 1;
      } else {
        return request;
      }
    }
    return -1;
  }

  // The query tokens in each of a request's matrices. The last matrix may have fewer.
  MLA_INLINE int matrix_tokens(QueryRange range) const {
    if (listing == Listing::kNone) return range.count;
    return sparse() ? 1 << union_log2 : kBlockTokens;
  }

  MLA_INLINE int matrices(QueryRange range) const {
    if (listing == Listing::kNone) return 1;
    return sparse() ? (range.count + (1 << union_log2) - 1) >> union_log2
                    : ceil_div(range.count, kBlockTokens);
  }

  MLA_INLINE int rows(QueryRange range) const {
    return matrix_tokens(range) * heads_per_kv.value();
  }

  MLA_INLINE RowIndex locate(int request, int first_token, int kv_head, int row) const {
    return {request, first_token + heads_per_kv.quotient(row),
            kv_head * heads_per_kv.value() + heads_per_kv.remainder(row)};
  }

 private:
  MLA_INLINE bool is_range(int begin, int end) const {
    return begin >= 0 && end >= begin && end <= tokens;
  }
};

}  // namespace mla
