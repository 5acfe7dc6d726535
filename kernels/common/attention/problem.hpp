// One validated attention call. It is passed to kernels by value.
#pragma once

#include "kernels/common/attention/bias.hpp"
#include "kernels/common/attention/block_lists.hpp"
#include "kernels/common/attention/prefix.hpp"

namespace mla {

// Where a kernel that keeps a key and a separate value in one row puts the value.
inline constexpr int kSeparateCols = 256;
static_assert(2 * kSeparateCols <= kMaxDv, "both fit the room for a latent key");

struct Problem {
  int batch = 0;
  Divisor kv_heads;    // times kv_repeats
  Divisor kv_repeats;  // a KV head counts once for each of its query heads if those have own lists
  int d_qk = 0;
  int d_v = 0;
  Format format = Format::kBf16;  // of the output and the arithmetic, so 16-bit
  Rounding rounding = Rounding::kNearestEven;
  float scale_log2 = 0;  // softmax_scale * log2(e)
  bool aligned = false;  // every row of q, the keys and out is whole, aligned 16-byte chunks
  bool is_prefill = false;
  bool invariant = false;  // a request's bits must not depend on the batch
  bool empty_lse_is_positive = false;
  bool allows_fp8_products = false;

  Queries queries;
  Mask mask;
  SharedPrefix prefix;
  QuantizedTensor q;
  KeySource sources[kSources];  // an unused second one selects nothing
  int source_count = 1;
  const float* sinks = nullptr;
  Tensor out;
  Tensor lse;  // in these two, data is null if not wanted
  Tensor max_logits;
  FaultFlags faults;
  Tensor values;  // of keys in no cache
  BlockLists blocks;
  Bias bias;

  MLA_INLINE bool has_cache() const { return sources[0].pages.has_table; }

  // What a walk needs of a plain call. The rest are constants, which rid a kernel of the code for
  // the rarer features: a short call waits for every instruction of its start.
  MLA_INLINE Problem as_plain(Listing listing) const {
    Problem plain;
    plain.invariant = invariant;
    plain.queries = queries;
    plain.queries.listing = listing;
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

  // Whether that leaves nothing out.
  bool needs_only_plain() const {
    const bool is_plain_mask = mask.before == kMaxKeys && !mask.top_left && mask.tree == nullptr &&
                               mask.partition.total_lens == nullptr;
    return is_plain_mask && prefix.pass == Pass::kOnly && kv_heads.value() == 1 && has_cache() &&
           sources[0].pages.starts == nullptr && queries.listing != Listing::kBlocks &&
           !sources[0].selection.holds_positions && !sources[1].selection.holds_positions;
  }

  // The same two for the commonest plain calls: uniform queries, and a rectangular page table or
  // one full list for each query.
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

  // The request must have queries.
  MLA_INLINE KeyRange keys_of(int request) const {
    if (prefix.pass != Pass::kPrefixes) return sources[0].pages.of(request, faults);
    return sources[0].pages.of(prefix.first_request(request, faults),
                               prefix.length(request, faults), faults);
  }

  // The leading keys of a request that another pass has taken.
  MLA_INLINE int keys_done(int request) const {
    return prefix.pass == Pass::kRest ? prefix.length(prefix.group_of(request), faults) : 0;
  }

  // Of a matrix of queries. Ragged lengths are on the device, so this takes their mean.
  int typical_rows() const { return queries.rows({0, ceil_div(queries.tokens, max(batch, 1))}); }

  // The most that any matrix can have.
  int max_rows() const {
    const bool uniform = queries.offsets == nullptr && prefix.pass != Pass::kPrefixes;
    return queries.rows({0, uniform ? queries.q_len : queries.tokens});
  }

  // For choosing between kernels whose bits differ: one of those two, unless the batch has no say.
  int deciding_rows(int rows) const {
    return invariant ? queries.rows({0, is_prefill ? kBlockTokens : 1}) : rows;
  }

  bool is_all_16_bit() const {
    return is_16_bit(q.format) && is_16_bit(sources[0].rows.format) &&
           is_16_bit(sources[1].rows.format);
  }
};

}  // namespace mla
