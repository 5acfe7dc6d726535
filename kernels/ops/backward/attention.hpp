// One validated mla_prefill_backward, and the arithmetic that its kernels share.
//
// With P the softmax of a row's logits, and dP = d_out . value for each key:
//
//   dS = P * (dP - sum of P * dP + d_lse)     d_q = sum over keys of dS * key * softmax_scale
//   d_v = sum over rows of P * d_out          d_k = sum over rows of dS * q * softmax_scale
//
// A kernel takes a few query rows at a time through all their keys, three times. The first sweep
// recomputes the softmax and the sum of P * dP, since taking that sum from the rounded output would
// spoil dS wherever one key leads. The second gives d_q and the bounds of key_sums.hpp. The third,
// which follows all of those, adds to d_k and d_v.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/ops/backward/key_sums.hpp"

namespace mla {

// What the first sweep finds of a query row. It is all zeros if the row sees no key.
struct RowGradient {
  float max2;        // the largest logit
  float normalizer;  // the factor from a weight, 2^(logit - max2), to P
  float kept;        // the share of the output that the sink leaves
  // The sum of P * dP, and what rounding it lost. A leading key's dP is nearly that sum, and its dS
  // is their difference.
  float mean_dp;
  float mean_dp_rest;
  float d_lse;  // the caller's, and what reaches the LSE through the sink
  float d_sink;

  MLA_INLINE bool sees_keys() const { return normalizer != 0; }

  // Each takes a key's weight, which is 0 if the key is hidden. Its dP and slope may then be NaN.
  MLA_INLINE float output_weight(float weight) const {
    const float if_seen = weight * normalizer * kept;
    return weight == 0 ? 0.0F : if_seen;
  }
  MLA_INLINE float d_score(float weight, float dp, float slope) const {
    const float if_seen =
        weight * normalizer * fmaf(kept, dp - mean_dp - mean_dp_rest, d_lse) * slope;
    return weight == 0 ? 0.0F : if_seen;
  }
};

// A score as a logit in base 2.
class Logit {
 public:
  MLA_INLINE Logit(const Problem& p, float score)
      : value_(score), scale_(p.scale_log2), slope_(p.scale_log2 * kLn2) {
    if (p.softcap_log2 == 0) return;
    value_ =
        soft_capped(score * p.scale_log2, p.softcap_log2, [](float x) { return fast_exp2(x); });
    scale_ = 1;
    const float tanh = value_ / p.softcap_log2;
    slope_ *= 1 - tanh * tanh;
  }

  // A bias of -infinity hides the key. Every sweep must round a logit alike, so the FMA is
  // explicit.
  MLA_INLINE float with_bias(float bias2) const {
    return bias2 == -kInfinity ? bias2 : fmaf(value_, scale_, bias2);
  }

  // The derivative of the natural logit by the score.
  MLA_INLINE float slope() const { return slope_; }

 private:
  float value_;
  float scale_;
  float slope_;
};

struct AttentionBackward {
  Problem p;
  Tensor d_out;
  Tensor d_lse;  // d_lse.data may be null
  Tensor d_q;
  Tensor d_keys[2];  // by KeySums::Part. A cache has only the first
  float* d_sinks = nullptr;

  // Optional, with block lists: of each `q_block_tokens` queries, how many take part.
  const int32_t* q_sizes = nullptr;
  int64_t q_sizes_stride = 0;
  int q_block_tokens = kBlockTokens;

  RowGradient* rows = nullptr;  // [tokens, heads]
  KeySums sums;
  char* scratch = nullptr;  // what a kernel's `scratch_bytes` asks for

  MLA_INLINE Code code() const { return packing_of(p.format).scheme.latent; }
  MLA_INLINE int kv_heads() const { return p.kv_repeats.quotient(p.kv_heads.value()); }

  MLA_INLINE RowGradient& row(RowIndex at) const {
    return rows[(at.outer * p.queries.q_len + at.token) * p.heads() + at.head];
  }

  // Ends a row's first sweep, which has added up its weights, and its weights times dP.
  MLA_INLINE RowGradient finish_row(RowIndex at, float max2, double weights,
                                    double weighted_dp) const {
    if (weights == 0) return {};
    const float lse2 = max2 + fast_log2(static_cast<float>(weights));
    const float sink2 = sink_logit(p.sinks, at.head);
    const float kept = sink_factor(sink2, lse2);
    const double mean = weighted_dp / weights;
    const auto mean_dp = static_cast<float>(mean);
    // NOLINTNEXTLINE(readability-suspicious-call-argument): swapped, they give the sink's share
    const float through_sink =
        sink2 == -kInfinity ? 0.0F : mean_dp * kept * sink_factor(lse2, sink2);
    const float given =
        d_lse.data != nullptr ? *reinterpret_cast<const float*>(d_lse.row(at)) : 0.0F;
    return {max2,         static_cast<float>(1 / weights),    kept,
            mean_dp,      static_cast<float>(mean - mean_dp), given + through_sink,
            -through_sink};
  }

  // A task is `block_rows` of all the requests' rows for one KV head, among the heads of `sums`.
  MLA_INLINE int head_tasks(int block_rows) const {
    return ceil_div(p.queries.tokens * p.queries.heads_per_kv.value(), block_rows);
  }
  int tasks(int block_rows) const {
    return sums.heads * p.kv_repeats.value() * head_tasks(block_rows);
  }

  // What is left of a task: a range of all the requests' rows.
  struct Task {
    int kv_head;
    Span rows;
  };

  MLA_INLINE Task task(int index, int block_rows) const {
    const int first = index % head_tasks(block_rows) * block_rows;
    return {sums.first_head * p.kv_repeats.value() + index / head_tasks(block_rows),
            {first, min(first + block_rows, p.queries.tokens * p.queries.heads_per_kv.value())}};
  }

  // Each matrix of queries is cut into blocks from its own first row, so that no result depends on
  // the rest of the batch. A task has the blocks that start in its rows. This moves it on by at
  // least a row, and returns whether a block started there.
  MLA_INLINE bool take_block(Task& left, int block_rows, Split& split) const {
    const Queries& all = p.queries;
    const int group = all.heads_per_kv.value();
    const int token = all.heads_per_kv.quotient(left.rows.begin);
    const int request = all.owner_of(token, p.batch);
    if (request < 0) {
      left.rows.begin = (token + 1) * group;
      return false;
    }
    const QueryRange queries = all.of(request, p.faults);
    const int own = token - request * all.q_len - queries.first_token;
    const int skipped =
        all.listing == Listing::kNone ? 0 : own - own % (all.sparse() ? 1 : kBlockTokens);
    const int first_row = (own - skipped) * group + all.heads_per_kv.remainder(left.rows.begin);
    const int matrix_rows = min(all.matrix_tokens(queries), queries.count - skipped) * group;
    const int count = min(block_rows - first_row % block_rows, matrix_rows - first_row);
    left.rows.begin += count;
    const RowBlock block{request, queries.first_token + skipped, left.kv_head, first_row,
                         min(count, queries_from(request, own))};
    if (first_row % block_rows != 0 || block.rows <= 0) return false;
    split = TileScheduler::whole(p, queries, block);
    return true;
  }

 private:
  // Returns how many consecutive queries of a request take part, from query `first` on.
  MLA_INLINE int queries_from(int request, int first) const {
    if (q_sizes == nullptr) return kMaxKeys;
    return max(q_sizes[request * q_sizes_stride + first / q_block_tokens], 0) -
           first % q_block_tokens;
  }
};

inline constexpr Features kPortableBackward =
    kBasicAttention | k16BitKeys | Features{Feature::kPagedCache,    Feature::kSlotLists,
                                            Feature::kPositionLists, Feature::kListLengths,
                                            Feature::kTreeMask,      Feature::kUncachedKeys,
                                            Feature::kBlockLists,    Feature::kUnalignedRows,
                                            Feature::kBias,          Feature::kSoftcap};

namespace cpu {
Kernel backward_kernel();
}

namespace gpu::hip {
Kernel backward_kernel();
}

}  // namespace mla
