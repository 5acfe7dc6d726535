// The gated pool of mla_prepare: a softmax over tokens for each column, and the state that carries
// a request's last tokens from one call to the next.
#pragma once

#include <cfloat>

#include "kernels/common/attention/queries.hpp"
#include "kernels/ops/cache/cache_row.hpp"
#include "kernels/ops/prepare/chunks.hpp"

namespace mla {

inline constexpr int kMaxPoolWidth = 1024;

// An online softmax for each of eight columns.
struct PoolSums {
  // Starting from a finite maximum gives a gate of -infinity a weight of zero.
  Values max{{-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}};
  Values weights{};
  Values sums{};

  MLA_INLINE void add(const PoolSums& other) {
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      // The side with the larger maximum has the factor 1, so one exponential serves both.
      const float lead = other.max.at[i] - max.at[i];
      const float decay = fast_exp2(-fabsf(lead) * kLog2e);
      const float mine = lead > 0 ? decay : 1;
      const float theirs = lead > 0 ? 1 : decay;
      max.at[i] = lead > 0 ? other.max.at[i] : max.at[i];
      weights.at[i] = fmaf(weights.at[i], mine, other.weights.at[i] * theirs);
      sums.at[i] = fmaf(sums.at[i], mine, other.sums.at[i] * theirs);
    }
  }

  // Adds kTokens tokens, for one more exponential than that. value(i) returns token i's values.
  template <int kTokens, class Value>
  MLA_DEVICE void add(const Values (&gates)[kTokens], Value value, bool is_first) {
    const Values before = max;
    MLA_UNROLL
    for (int i = 0; i < kTokens * kChunkValues; ++i)
      max.at[i / kTokens] = fmaxf(max.at[i / kTokens], gates[i % kTokens].at[i / kTokens]);
    if (!is_first) {
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) {
        const float decay = fast_exp2((before.at[i] - max.at[i]) * kLog2e);
        weights.at[i] *= decay;
        sums.at[i] *= decay;
      }
    }
    MLA_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const Values own = value(token);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) {
        const float weight = fast_exp2((gates[token].at[i] - max.at[i]) * kLog2e);
        weights.at[i] += weight;
        sums.at[i] = fmaf(own.at[i], weight, sums.at[i]);
      }
    }
  }

  MLA_INLINE Values mean() const {
    Values values;
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i)
      values.at[i] = sums.at[i] * fast_reciprocal(weights.at[i]);
    return values;
  }
};

// Where a token stands in its request.
struct PoolToken {
  float* state = nullptr;  // the request's, or the first page; null if the token is left out
  const int32_t* pages = nullptr;  // the request's row of a page table
  int token = 0;
  int position = 0;
  int earlier = 0;  // the request's tokens before it in this call
  int later = 0;    // and after it
};

struct Pool {
  int ratio = 0;  // 0 if the transform has no pool
  int span = 0;   // the tokens in one softmax
  int width = 0;  // of a pooled row
  int row = 0;    // of a row of values or gates
  Code code = Code::kBf16;
  bool aligned = false;
  // Whether a token can be saved while others are pooled, since no request has enough tokens to
  // overwrite a row of its ring that is still needed.
  bool saves_at_once = false;
  int batch = 0;
  int states = 0;
  Divisor ring;
  Queries requests;
  Tensor values;
  Tensor gates;
  const float* bias = nullptr;
  float* state = nullptr;
  int64_t state_stride = 0;
  const int32_t* state_indices = nullptr;
  int table_len = 0;  // 0 unless the states are pages
  int64_t table_stride = 0;
  FaultFlags faults;

  MLA_INLINE bool exists() const { return ratio > 0; }

  MLA_INLINE PoolToken find(int token, Integers positions) const {
    const int request = requests.owner_of(token, batch);
    if (request < 0) return {.token = token};
    const QueryRange range = requests.of(request, faults);
    const int earlier = token - range.first_token - request * requests.q_len;
    const int index = table_len > 0 ? 0 : state_indices[request];
    if (index >= states) faults.raise(Fault::kState);
    if (index < 0 || index >= states) return {.token = token};
    const int64_t first = positions[token - earlier];
    if (first < 0 || first >= kMaxKeys - earlier || positions[token] != first + earlier) {
      faults.raise(Fault::kPosition);
      return {.token = token};
    }
    return {state + index * state_stride,
            state_indices + request * table_stride,
            token,
            static_cast<int>(first) + earlier,
            earlier,
            range.count - 1 - earlier};
  }

  // Sums eight columns over every `step`th token, from the `first`, of the span that ends at
  // `last`. With kHasPlain, the commonest batch has a copy of the code with no branch between its
  // loads. That takes more registers, and gives the same bits.
  template <bool kHasPlain = true>
  MLA_DEVICE PoolSums sum(const PoolToken& last, int col, int first, int step) const {
    PoolSums total;
    MLA_NO_UNROLL
    for (int index = first; index < span; index += kBatch * step) {
      if (kHasPlain && aligned && code == Code::kBf16 && span - 1 - index <= last.earlier &&
          index + (kBatch - 1) * step < span) {
        add_batch<true>(last, col, index, step, index == first, total);
      } else {
        add_batch<false>(last, col, index, step, index == first, total);
      }
    }
    return total;
  }

  // Copies every `step`th chunk of a token, from the `first`, into its request's ring or page.
  MLA_INLINE void save(const PoolToken& own, int first, int step) const {
    if (table_len == 0 && own.later >= ring.value()) return;
    float* to = saved(own, 0);
    if (to == nullptr) return;
    MLA_NO_UNROLL
    for (int col = first * kChunkValues; col < row; col += step * kChunkValues) {
      const Values value = read_chunk(values.row({0, own.token, 0}), col, code, aligned);
      const Values gate = read_chunk(gates.row({0, own.token, 0}), col, code, aligned);
      write_floats(to, col, value, aligned);
      write_floats(to + row, col, gate, aligned);
    }
  }

 private:
  static constexpr int kBatch = 4;  // the tokens that share a rescale

  // Where a token's eight values and gates are. Both are null if it takes no part.
  struct Term {
    const char* values = nullptr;
    const char* gates = nullptr;
    bool is_new = true;  // or else it was saved as floats by an earlier call
  };

  MLA_DEVICE Term find_term(const PoolToken& last, int col, int index, bool is_known_new) const {
    const int back = span - 1 - index;
    const int own_col = col + (index >= ratio ? width : 0);
    if (!is_known_new && (back < 0 || back > last.position)) return {};
    if (is_known_new || back <= last.earlier) {
      const RowIndex at{0, last.token - back, 0};
      const int offset = own_col * (is_known_new ? kValueBytes : bits_of(code) / 8);
      return {values.row(at) + offset, gates.row(at) + offset, true};
    }
    const float* old = saved(last, back);
    if (old == nullptr) return {};
    return {reinterpret_cast<const char*>(old + own_col),
            reinterpret_cast<const char*>(old + row + own_col), false};
  }

  // With kIsPlain, all of the batch's tokens are this call's, in aligned bf16.
  template <bool kIsPlain>
  MLA_DEVICE void add_batch(const PoolToken& last, int col, int first, int step, bool is_first,
                            PoolSums& total) const {
    // A GPU lacks the registers to have all of the batch's loads in flight.
    MLA_NO_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Term term = find_term(last, col, first + i * step, kIsPlain);
      if (term.values == nullptr) continue;
      gpu::prefetch_to_l2(term.gates);
      gpu::prefetch_to_l2(term.values);
    }
    Term terms[kBatch];
    Chunk plain_values[kBatch] = {};
    const auto read = [&](const char* from, bool is_new) MLA_INLINE_LAMBDA {
      return kIsPlain ? read_chunk(from, 0, Code::kBf16, true)
                      : read_chunk(from, 0, is_new ? code : Code::kFloat, aligned, from != nullptr);
    };
    Values logits[kBatch];
    MLA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * step;
      terms[i] = find_term(last, col, index, kIsPlain);
      if constexpr (kIsPlain) plain_values[i] = load_codes(terms[i].values, 16);
      const bool exists = kIsPlain || terms[i].gates != nullptr;
      const int own = (index < ratio ? index * row : (index - ratio) * row + width) + col;
      const Values added = read_chunk(reinterpret_cast<const char*>(bias), own, Code::kFloat,
                                      kIsPlain || aligned, exists && bias != nullptr);
      logits[i] = read(terms[i].gates, terms[i].is_new);
      MLA_UNROLL
      for (int j = 0; j < kChunkValues; ++j)
        logits[i].at[j] = exists ? logits[i].at[j] + added.at[j] : -kInfinity;
    }
    total.add(
        logits,
        [&](int i) MLA_INLINE_LAMBDA {
          return kIsPlain ? decode(plain_values[i], Code::kBf16, {})
                          : read(terms[i].values, terms[i].is_new);
        },
        is_first);
  }

  // Returns where the values and then the gates of the token `back` positions before `own` are
  // saved, or null if it has no state or no page.
  MLA_INLINE float* saved(const PoolToken& own, int back) const {
    if (own.state == nullptr) return nullptr;
    const int position = own.position - back;
    int page = 0;
    if (table_len > 0) {
      page = ring.quotient(position) < table_len ? own.pages[ring.quotient(position)] : states;
      if (page >= states || (page < 0 && back > 0)) faults.raise(Fault::kState);
      if (page < 0 || page >= states) return nullptr;
    }
    return own.state + page * state_stride + int64_t{2} * ring.remainder(position) * row;
  }
};

// The step that follows the pooling, for for_each_row(). It saves the tokens of a pool that cannot
// save at once. It also checks every request's offsets, since no token belongs to a request with
// invalid ones.
struct SaveTokens {
  Pool pool;
  Integers positions;

  // A ring keeps only a request's last tokens. If those are fewer than all, a row is one of them.
  MLA_INLINE bool takes_last_tokens() const {
    return pool.table_len == 0 && int64_t{pool.batch} * pool.ring.value() < pool.requests.tokens;
  }
  int rows() const {
    return takes_last_tokens() ? pool.batch * pool.ring.value() : pool.requests.tokens;
  }

  MLA_INLINE void operator()(int row, int first, int step) const {
    int token = row;
    if (takes_last_tokens()) {
      const int request = pool.ring.quotient(row);
      const QueryRange range = pool.requests.of(request, pool.faults);
      const int index = range.count - 1 - pool.ring.remainder(row);
      token = index < 0 ? -1 : request * pool.requests.q_len + range.first_token + index;
    }
    if (token >= 0) pool.save(pool.find(token, positions), first, step);
    for (int request = first; row == 0 && request < pool.batch; request += step)
      pool.requests.of(request, pool.faults);
  }
};

}  // namespace mla
