// One validated mla_prefill_backward, and the arithmetic that its kernels share.
//
// With P the softmax of a row's logits, and dP = d_out . value for each key:
//
//   dS = P * (dP - sum of P * dP + d_lse)     d_q = sum over keys of dS * key * softmax_scale
//   d_v = sum over rows of P * d_out          d_k = sum over rows of dS * q * softmax_scale
//
// A kernel makes three sweeps over the pairs of a query and a key. The first recomputes the softmax
// and the sum of P * dP, since taking that sum from the rounded output would spoil dS wherever one
// key leads. The second gives d_q, and the third d_k and d_v. The portable kernels add those two up
// as key_sums.hpp says, with bounds from the second sweep.
#pragma once

#include <type_traits>

#include "kernels/common/kernel.hpp"
#include "kernels/common/numeric/alignment.hpp"
#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/ops/backward/key_sums.hpp"
#include "kernels/ops/backward/rounding_audit.hpp"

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

// A RowGradient in the form that takes a mainloop the fewest instructions, for a call with no bias
// or soft-capping. A row that sees no key has an `offset` of -infinity.
struct alignas(16) RowFactors {
  struct alignas(8) Exponent {
    float top;  // a score, which is subtracted first so that huge ones cancel exactly
    float offset;

    // Returns P times the share that the sink leaves.
    MLA_INLINE float weight(float score, float scale_log2) const {
      return fast_exp2(fmaf(score - top, scale_log2, offset));
    }
  } exponent;

  struct alignas(8) Mean {
    float dp;
    float shift;

    // Returns dS, without the softmax scale.
    MLA_INLINE float d_score(float weight, float own_dp) const {
      return weight * (own_dp - dp + shift);
    }
  } mean;

  // `top2` is the logit of the score `top`.
  MLA_INLINE static RowFactors of(const RowGradient& row, float top, float top2) {
    // With less than this, d_lse would overflow when it is divided.
    constexpr float kLeastKept = 0x1p-80F;
    if (!row.sees_keys()) return {{0, -kInfinity}, {0, 0}};
    const float kept = fmaxf(row.kept, kLeastKept);
    return {{top, top2 - row.max2 + fast_log2(row.normalizer) + fast_log2(kept)},
            {row.mean_dp, row.d_lse / kept - row.mean_dp_rest}};
  }

  // The same with a `top` and a `shift` of 0, which the fast mode then need not apply.
  MLA_INLINE RowFactors folded(float scale_log2) const {
    return {{0, fmaf(-exponent.top, scale_log2, exponent.offset)}, {mean.dp - mean.shift, 0}};
  }

  MLA_INLINE bool is_finite() const {
    return (exponent.top + mean.dp + mean.shift) * 0 == 0 && exponent.offset == exponent.offset;
  }
};

// A row of dS or P is multiplied by a power of two before it is rounded to fp16, since gradients
// are often far below its range. The power only ever falls. bf16 needs none.
template <class T>
class OperandScale {
 public:
  static constexpr bool kIsNeeded = std::is_same_v<T, Fp16>;

  // Takes the row's largest magnitude in the next tile. Returns the factor for what has been
  // accumulated so far.
  MLA_INLINE float fit(float largest) {
    constexpr float kCeiling = 0x1p15F;
    constexpr int kFittedLog2 = 12;
    const int before = log2_;
    if (largest * factor() > kCeiling)
      log2_ = kFittedLog2 + 127 - static_cast<int>(bit_cast<uint32_t>(largest) >> 23);
    return power_of_two(max(log2_ - before, -126));
  }

  MLA_INLINE float factor() const { return kIsNeeded ? power_of_two(log2_) : 1; }
  MLA_INLINE float inverse() const { return kIsNeeded ? power_of_two(-log2_) : 1; }

 private:
  int log2_ = 60;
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
  bool is_fast = false;  // see MLA_PRODUCTS_FAST_BACKWARD

  // Optional, with block lists: of each `q_block_tokens` queries, how many take part.
  const int32_t* q_sizes = nullptr;
  int64_t q_sizes_stride = 0;
  int q_block_tokens = kBlockTokens;

  RowGradient* rows = nullptr;    // [tokens, heads]
  RowFactors* factors = nullptr;  // the same
  KeySums sums;
  char* scratch = nullptr;  // what a kernel's `scratch_bytes` asks for
  AuditGate gate;

  // Returns the call in the default mode. With the audit of fast passes that are `done`, its
  // launches do nothing if that passes.
  AttentionBackward in_default_mode(const RoundingAudit* done = nullptr) const {
    AttentionBackward again = *this;
    again.is_fast = false;
    again.gate = {done, p.scale_log2 * kLn2};
    return again;
  }

  MLA_INLINE Code code() const { return packing_of(p.format).scheme.latent; }
  // Reads an aligned chunk of one of the call's 16-bit arrays.
  MLA_INLINE Values read(const char* chunk) const {
    return decode(load_codes(chunk, 16), code(), {});
  }
  MLA_INLINE int kv_heads() const { return p.kv_repeats.quotient(p.kv_heads.value()); }

  MLA_INLINE int row_number(RowIndex at) const {
    return (at.outer * p.queries.q_len + at.token) * p.heads() + at.head;
  }
  MLA_INLINE RowGradient& row(RowIndex at) const { return rows[row_number(at)]; }

  // Whether every row of the call and of its gradients is whole, aligned chunks.
  bool is_all_aligned() const {
    return p.aligned && is_aligned(d_out) && is_aligned(d_q) && is_aligned(d_keys[0]) &&
           is_aligned(d_keys[1]);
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

namespace gpu::hopper {
Kernel backward_kernel();
Kernel sparse_backward_kernel();
}  // namespace gpu::hopper

}  // namespace mla
