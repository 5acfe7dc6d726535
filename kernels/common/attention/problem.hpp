// One validated attention call. It is passed to kernels by value.
#pragma once

#include "kernels/common/attention/bias.hpp"
#include "kernels/common/attention/block_lists.hpp"
#include "kernels/common/attention/output_cast.hpp"
#include "kernels/common/attention/prefix.hpp"

namespace mla {

// A kernel that keeps a key and its separate value in one tile row puts the value at this column.
inline constexpr int kSeparateCols = 256;
static_assert(2 * kSeparateCols <= kMaxDv, "both fit the room for a latent key");

// Where queries share a union of their lists: a bit for each of its entries, which is set if a
// query's own list has that entry.
struct UnionMembers {
  uint64_t* words = nullptr;
  int token_words = 0;       // for each query token of the batch
  int second_list_word = 0;  // the first that is of the second cache's list

  // Returns the word of the 64 entries from `first` on.
  MLA_INLINE uint64_t* of(int token, bool is_second, int first) const {
    return words +
           (int64_t{token} * token_words + (is_second ? second_list_word : 0) + (first >> 6));
  }
};

struct Problem {
  int batch = 0;
  Divisor kv_heads;  // the number of KV heads, times kv_repeats
  // How often each KV head is repeated: once for each of its query heads if those have their own
  // lists, and else once.
  Divisor kv_repeats;
  int d_qk = 0;
  int d_v = 0;
  Format format = Format::kBf16;  // of the products, and of an output that is not float
  Rounding rounding = Rounding::kNearestEven;
  float scale_log2 = 0;  // softmax_scale * log2(e)
  bool aligned = false;  // every row of q, the keys and out is whole, aligned 16-byte chunks
  bool is_prefill = false;
  bool invariant = false;  // a request's bits must not depend on the batch
  bool empty_lse_is_positive = false;
  bool allows_fp8_products = false;
  bool allows_int16_products = false;
  bool has_float_output = false;

  Queries queries;
  Mask mask;
  SharedPrefix prefix;
  QuantizedTensor q;
  KeySource sources[kSources];  // the second has empty lists if it is unused
  int source_count = 1;
  float softcap_log2 = 0;  // softcap * log2(e); 0 if logits are not capped
  const float* sinks = nullptr;
  Tensor out;
  Tensor lse;  // lse.data and max_logits.data are null if not wanted
  Tensor max_logits;
  FaultFlags faults;
  Tensor values;  // the separate V of keys that are in no cache
  BlockLists blocks;
  Bias bias;
  UnionMembers members;
  OutputCast cast;

  MLA_INLINE bool has_cache() const { return sources[0].pages.has_table; }

  MLA_INLINE bool is_wide() const { return d_qk > kMaxDqk || d_v > kMaxDv; }

  // Returns the columns of a key that one of its panels has: see kWidePanels.
  MLA_INLINE Span panel_cols(int panel) const {
    return {panel * kMaxDv, panel == 0 && is_wide() ? kMaxDv : d_qk};
  }

  Code out_code() const {
    return has_float_output ? Code::kFloat : packing_of(format).scheme.latent;
  }

  // Returns a copy with only the fields that the tile scheduler needs for a "plain" call, which is
  // one that uses none of the rarer features. The other fields are then constants, so the compiler
  // drops their code. That matters because a short call waits for every instruction of its
  // prologue.
  MLA_INLINE Problem as_plain(Listing listing) const {
    Problem plain;
    plain.invariant = invariant;
    plain.queries = queries;
    plain.queries.listing = listing;
    plain.queries.union_log2 = 0;
    plain.mask.ahead = mask.ahead;
    plain.faults = faults;
    MLA_UNROLL
    for (int index = 0; index < kSources; ++index) {
      plain.sources[index].selection = sources[index].selection;
      plain.sources[index].selection.holds_positions = false;
    }
    plain.sources[0].pages = sources[0].pages;
    plain.sources[0].pages.starts = nullptr;
    plain.sources[0].pages.has_table = true;
    return plain;
  }

  // Whether as_plain() describes this call completely.
  bool needs_only_plain() const {
    const bool is_plain_mask = mask.before == kMaxKeys && !mask.top_left && mask.tree == nullptr &&
                               mask.partition.total_lens == nullptr;
    return is_plain_mask && prefix.pass == Pass::kOnly && kv_heads.value() == 1 && has_cache() &&
           sources[0].pages.starts == nullptr && queries.listing != Listing::kBlocks &&
           queries.union_log2 == 0 && !sources[0].selection.holds_positions &&
           !sources[1].selection.holds_positions;
  }

  // As as_plain(), for the "simple" calls, which are the commonest plain ones: uniform queries, and
  // either a rectangular page table or one full list for each query.
  MLA_INLINE Problem as_simple(Listing listing) const {
    Problem simple = as_plain(listing);
    simple.invariant = false;
    simple.queries.offsets = nullptr;
    simple.sources[0].pages.offsets = nullptr;
    simple.sources[0].selection.lengths = nullptr;
    simple.sources[1].selection = {};
    return simple;
  }

  bool needs_only_simple() const {
    return needs_only_plain() && !invariant && queries.offsets == nullptr && source_count == 1 &&
           sources[0].pages.offsets == nullptr && sources[0].selection.lengths == nullptr;
  }

  MLA_INLINE int heads() const { return kv_heads.value() * queries.heads_per_kv.value(); }

  MLA_INLINE QueryRange queries_of(int request) const {
    if (prefix.pass != Pass::kPrefixes) return queries.of(request, faults);
    const int first = prefix.first_request(request, faults);
    const int last = prefix.first_request(request + 1, faults);
    const int begin = queries.offsets != nullptr ? queries.offsets[first] : first * queries.q_len;
    const int end = queries.offsets != nullptr ? queries.offsets[last] : last * queries.q_len;
    if (begin >= 0 && begin <= end && end <= queries.tokens && first <= last)
      return {begin, end - begin};
    faults.raise(Fault::kPrefix);
    return {0, 0};
  }

  // Returns the keys of a request, which must have at least one query.
  MLA_INLINE KeyRange keys_of(int request) const {
    if (prefix.pass != Pass::kPrefixes) return sources[0].pages.of(request, faults);
    return sources[0].pages.of(prefix.first_request(request, faults),
                               prefix.length(request, faults), faults);
  }

  // Returns how many of a request's leading keys the shared-prefix pass has already covered.
  MLA_INLINE int keys_done(int request) const {
    return prefix.pass == Pass::kRest ? prefix.length(prefix.group_of(request), faults) : 0;
  }

  // Returns a tensor with a row of `row_bytes` for each of the call's tokens and heads.
  Tensor packed_rows(char* data, int64_t row_bytes) const {
    return {data, row_bytes * heads() * queries.q_len, row_bytes * heads(), row_bytes};
  }

  // The order of those rows.
  RowOrder row_order() const {
    return {queries.tokens * heads(), Divisor(heads()),
            Divisor(queries.offsets != nullptr ? queries.tokens : queries.q_len)};
  }

  // The rows of a typical query matrix. Ragged lengths are on the device, so this uses their mean.
  int typical_rows() const { return queries.rows({0, ceil_div(queries.tokens, max(batch, 1))}); }

  // An upper bound on the rows of any query matrix.
  int max_rows() const {
    const bool uniform = queries.offsets == nullptr && prefix.pass != Pass::kPrefixes;
    return queries.rows({0, uniform ? queries.q_len : queries.tokens});
  }

  // The row count by which to choose between kernels that round differently. It is `rows`, unless
  // the call is batch-invariant and the choice must not depend on the batch.
  int deciding_rows(int rows) const {
    return invariant ? queries.rows({0, is_prefill ? kBlockTokens : 1}) : rows;
  }

  // Whether a tile may hold a key that one of its rows does not see. The keys outside a lone
  // query's span are never read, and a sparse call's lists hold no hidden key.
  bool may_read_hidden_keys() const {
    const bool has_several_queries = max_rows() > queries.heads_per_kv.value();
    return bias.exists() || mask.tree != nullptr || (mask.hides_any() && has_several_queries);
  }

  bool is_all_16_bit() const {
    return is_16_bit(q.format) && is_16_bit(sources[0].rows.format) &&
           is_16_bit(sources[1].rows.format);
  }
};

}  // namespace mla
