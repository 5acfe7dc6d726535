// Which queries a request has. For one KV head they form a matrix, token-major, whose row r is
// query r / heads_per_kv with the (r % heads_per_kv)th head of that KV head. In a sparse call no
// two queries share their keys, so each is a matrix of its own.
#pragma once

#include "kernels/common/faults.hpp"
#include "kernels/common/tensors.hpp"

namespace mla {

struct QueryRange {
  int first_token;
  int count;
};

struct Queries {
  const int32_t* offsets = nullptr;  // null when uniform
  int q_len = 0;                     // when uniform
  int tokens = 0;                    // in the whole batch
  Divisor heads_per_kv;
  bool sparse = false;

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

  MLA_INLINE int matrices(QueryRange range) const { return sparse ? range.count : 1; }

  // Of each matrix.
  MLA_INLINE int rows(QueryRange range) const {
    return (sparse ? 1 : range.count) * heads_per_kv.value();
  }

  // The most rows that any matrix can have.
  MLA_INLINE int max_rows() const { return rows({0, offsets == nullptr ? q_len : tokens}); }

  MLA_INLINE RowIndex locate(int request, int first_token, int kv_head, int row) const {
    return {request, first_token + heads_per_kv.quotient(row),
            kv_head * heads_per_kv.value() + heads_per_kv.remainder(row)};
  }
};

}  // namespace mla
