// Views of the caller's buffers. All strides are in bytes.
#pragma once

#include "kernels/common/numeric/numbers.hpp"

namespace mla {

// A chunk is the widest load or store: 16 bytes, or eight 16-bit values.
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunkValues = kChunkBytes / kValueBytes;

// The widest key and value that most kernels make room for.
inline constexpr int kMaxDqk = 576;
inline constexpr int kMaxDv = 512;

// A "wide" key has more columns than that. Kernels take it as two panels, which each fit that room:
// its first kMaxDv columns, and the rest.
inline constexpr int kWidePanels = 2;
inline constexpr int kWideDqk = kMaxDv + kMaxDqk;
inline constexpr int kWideDv = kMaxDv + kMaxDv;

MLA_INLINE constexpr int value_panels(int d_v) { return d_v > kMaxDv ? kWidePanels : 1; }

struct RowIndex {
  int outer;  // the request for queries and results, the page for keys
  int token;
  int head;
};

// Numbers the rows of queries or results: by request, then token, then head.
struct RowOrder {
  int count = 0;
  Divisor heads;
  Divisor q_len;  // all of the tokens, in a ragged call

  // Returns a row's token among those of the whole batch.
  MLA_INLINE int token(int row) const { return heads.quotient(row); }

  MLA_INLINE RowIndex locate(int row) const {
    return {q_len.quotient(token(row)), q_len.remainder(token(row)), heads.remainder(row)};
  }
};

// An array of 32-bit or of 64-bit integers.
struct Integers {
  const int32_t* narrow = nullptr;
  const int64_t* wide = nullptr;

  MLA_INLINE bool exists() const { return narrow != nullptr || wide != nullptr; }
  MLA_INLINE int64_t operator[](int i) const { return narrow != nullptr ? narrow[i] : wide[i]; }
};

struct Tensor {
  char* data = nullptr;
  int64_t outer_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  MLA_INLINE char* row(RowIndex at) const {
    return data + (at.outer * outer_stride + at.token * token_stride + at.head * head_stride);
  }
};

// The addresses of a query or key. Its columns from `rope_col` on may lie in a second buffer.
struct RowParts {
  char* latent = nullptr;
  char* rope = nullptr;
  int rope_col = 0;

  // `bits` is the size of a value in the part that holds `col`.
  MLA_INLINE char* column(int col, int bits = kValueBytes * 8) const {
    return col < rope_col ? latent + static_cast<uint32_t>(col * bits) / 8
                          : rope + static_cast<uint32_t>((col - rope_col) * bits) / 8;
  }
};

struct TensorParts {
  Tensor latent;
  Tensor rope;       // all zero if the RoPE part is in the same buffer
  int rope_col = 0;  // the first column in `rope`, or d_qk if that is unused

  MLA_INLINE RowParts row(RowIndex at) const { return {latent.row(at), rope.row(at), rope_col}; }
};

}  // namespace mla
