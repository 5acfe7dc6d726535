// Which keys a query sees. Every mask comes down to a RowView, which is all that kernels know.
#pragma once

#include "kernels/common/attention/paged_keys.hpp"
#include "kernels/common/attention/queries.hpp"

namespace mla {

inline constexpr int kTreeKeys = 64;

// The lowest `count` bits, for any count.
MLA_INLINE uint64_t low_bits(int count) {
  return count < 64 ? ~(~uint64_t{0} << max(count, 0)) : ~uint64_t{0};
}

struct Span {
  int begin;
  int end;

  MLA_INLINE bool empty() const { return begin >= end; }
};

// The positions that one query sees. They are a span, of whose last 64 positions a tree mask hides
// those that have their bit set in `hidden`.
struct alignas(16) RowView {
  Span span;
  uint64_t hidden;

  // Returns a bit for each of the 64 positions from `first`, which is set if the query sees it.
  MLA_INLINE uint64_t seen(int first) const {
    const int end = span.end - first;
    const uint64_t in_span = low_bits(end) & ~low_bits(span.begin - first);
    if (end <= 0 || end >= 2 * kTreeKeys) return in_span;
    return in_span & ~(end < kTreeKeys ? hidden >> (kTreeKeys - end) : hidden << (end - kTreeKeys));
  }
};

// A rank's share of a sequence under context parallelism: in each `cycle` positions, `run` of them
// from `first`.
struct Partition {
  const int32_t* total_lens = nullptr;  // null if the call has every key
  Divisor cycle;
  int run = 1;
  int first = 0;

  // Returns how many of this rank's keys come before a position of the whole sequence.
  MLA_INLINE int count_before(int position) const {
    if (total_lens == nullptr) return position;
    const int cycles = cycle.quotient(position);
    return cycles * run + clamp(position - cycles * cycle.value() - first, 0, run);
  }
};

// A query sees from `before` positions before its own up to, but not including, `ahead` past it.
// kMaxKeys is no limit.
struct Mask {
  int before = kMaxKeys;
  int ahead = kMaxKeys;
  bool top_left = false;
  const uint64_t* tree = nullptr;
  Partition partition;

  MLA_INLINE bool hides_any() const {
    return before < kMaxKeys || ahead < kMaxKeys || tree != nullptr;
  }
};

// A mask applied to one request. Tokens count as in RowIndex, and positions as in KeyRange.
struct Visibility {
  Span keys;        // the positions that can be read
  int total;        // keys in the whole sequence
  int diagonal;     // the first query's position in the whole sequence
  int first_token;  // the request's first query token
  int first_word;   // the request's first word in mask.tree; negative if it has no tree mask

  MLA_INLINE static Visibility of(const Mask& mask, const Queries& all, int request,
                                  QueryRange queries, const KeyRange& keys, FaultFlags faults) {
    int total = keys.length;
    if (mask.partition.total_lens != nullptr) {
      total = mask.partition.total_lens[request];
      if (total < 0) faults.raise(Fault::kKvLength);
    }
    total = clamp(total, 0, kMaxKeys);
    const bool has_tree = mask.tree != nullptr && queries.count <= kTreeKeys;
    if (mask.tree != nullptr && !has_tree) faults.raise(Fault::kExtent);
    return {{keys.first, keys.end},
            total,
            mask.top_left ? 0 : total - queries.count,
            queries.first_token,
            has_tree ? request * all.q_len + queries.first_token : -1};
  }

  // The span of positions that a query token sees. Neither end decreases from one token to the
  // next.
  MLA_INLINE int begin(const Mask& mask, int token) const {
    if (mask.before == kMaxKeys) return keys.begin;
    return position_of(mask, diagonal + (token - first_token) - mask.before);
  }
  MLA_INLINE int end(const Mask& mask, int token) const {
    return position_of(mask, diagonal + (token - first_token) + mask.ahead);
  }

  // Every query from `token` on sees all positions from its begin() up to the one returned.
  MLA_INLINE int unbroken_end(const Mask& mask, int token) const {
    return first_word < 0 ? end(mask, token) : position_of(mask, diagonal);
  }

  MLA_INLINE RowView view(const Mask& mask, int token) const {
    RowView view{{begin(mask, token), end(mask, token)}, 0};
    if (first_word < 0) return view;
    const uint64_t word = mask.tree[first_word + (token - first_token)];
    // Each draft token shifts the earlier ones down by a bit, unless another rank holds its key.
    int position = position_of(mask, diagonal);
    MLA_NO_UNROLL
    for (int draft = 0; position < view.span.end; ++draft) {
      const int next = position_of(mask, diagonal + draft + 1);
      if (next > position) view.hidden = view.hidden >> 1 | (~word >> draft) << (kTreeKeys - 1);
      position = next;
    }
    return view;
  }

 private:
  // Returns the local position of this rank's first key at or after position `place` of the whole
  // sequence.
  MLA_INLINE int position_of(const Mask& mask, int place) const {
    const int count = mask.partition.count_before(clamp(place, 0, total));
    return keys.begin + min(count, keys.end - keys.begin);
  }
};

}  // namespace mla
