// The steps of attention's backward pass around its sweeps, for ForEachItem, and their order.
#pragma once

#include "kernels/ops/backward/attention.hpp"

namespace mla {

// Clears every row, so that those of no request add nothing to d_sinks. It also checks each
// request's offsets, since no row belongs to a request whose offsets are invalid.
struct ClearRows {
  AttentionBackward b;

  MLA_INLINE int rows() const { return b.p.queries.tokens * b.p.heads(); }
  int64_t count() const { return max(rows(), b.p.batch); }

  MLA_INLINE void operator()(int64_t index) const {
    if (index < rows()) b.rows[index] = {};
    if (index < b.p.batch) b.p.queries.of(static_cast<int>(index), b.p.faults);
  }
};

struct ClearSums {
  KeySums sums;

  int64_t count() const { return sums.rows() * sums.row_words(); }
  MLA_INLINE void operator()(int64_t index) const { sums.words[index] = 0; }
};

// Rounds the sums into d_k and d_v. An item is up to eight columns of one key.
struct StoreKeyGradients {
  AttentionBackward b;

  MLA_INLINE int key_chunks() const { return ceil_div(b.p.d_qk, int{kChunkValues}); }
  MLA_INLINE int chunks() const {
    return key_chunks() + (b.p.has_cache() ? 0 : ceil_div(b.p.d_v, int{kChunkValues}));
  }
  int64_t count() const { return b.sums.rows() * chunks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [row, chunk] = Cell(index, chunks());
    const bool is_key = chunk < key_chunks();
    const KeySums::Part part = is_key ? KeySums::kKey : KeySums::kValue;
    const FixedPoint fixed(*b.sums.bound(row, part));
    char* to = b.d_keys[part].row(b.sums.locate(row));
    const int first = (is_key ? chunk : chunk - key_chunks()) * kChunkValues;
    const int end = min(first + kChunkValues, is_key ? b.p.d_qk : b.p.d_v);
    for (int col = first; col < end; ++col)
      write_plain(to, col, b.code(), fixed.decode(b.sums.sums(row, part)[col]));
  }
};

// Sums the rows' d_sink over the tokens, in two rounds. The first leaves the sum of each run of
// tokens in its first row, and the second adds those up.
struct SumSinkGradients {
  static constexpr int kRunTokens = 256;

  AttentionBackward b;
  bool is_second;

  MLA_INLINE int runs() const {
    return is_second ? 1 : ceil_div(b.p.queries.tokens, int{kRunTokens});
  }
  int64_t count() const { return b.d_sinks != nullptr ? int64_t{runs()} * b.p.heads() : 0; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [run, head] = Cell(index, b.p.heads());
    const int64_t first = run * kRunTokens;
    const int64_t end =
        is_second ? b.p.queries.tokens : min<int64_t>(first + kRunTokens, b.p.queries.tokens);
    double sum = 0;
    for (int64_t token = first; token < end; token += is_second ? kRunTokens : 1)
      sum += b.rows[token * b.p.heads() + head].d_sink;
    (is_second ? b.d_sinks[head] : b.rows[first * b.p.heads() + head].d_sink) =
        static_cast<float>(sum);
  }
};

template <class ForEachItem>
void sum_sink_gradients(const AttentionBackward& b, ForEachItem for_each_item) {
  for (const bool is_second : {false, true}) for_each_item(SumSinkGradients{b, is_second});
}

// Runs a whole call, for as many KV heads at a time as its sums have room for. `sweep` makes all
// three sweeps for those heads.
template <class Clear = ClearSums, class Store = StoreKeyGradients, class Sweep, class ForEachItem>
void differentiate_attention(AttentionBackward b, Sweep sweep, ForEachItem for_each_item) {
  for_each_item(ClearRows{b});
  for (; b.sums.first_head < b.kv_heads(); b.sums.first_head += b.sums.heads) {
    b.sums.heads = min(b.sums.heads, b.kv_heads() - b.sums.first_head);
    for_each_item(Clear{b.sums});
    if (b.p.queries.tokens > 0) sweep(b);
    for_each_item(Store{b});
  }
  sum_sink_gradients(b, for_each_item);
}

}  // namespace mla
