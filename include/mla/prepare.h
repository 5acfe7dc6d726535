/* libmla: the row-wise work between a layer's projections and its attention. The rules of mla.h
 * hold here too.
 * SPDX-License-Identifier: MIT
 *
 * One call takes the tokens of a step through several transforms at once. A transform has
 * these stages, in this order. All but the last are optional, and nothing is rounded before it.
 *
 *   pool -> norm -> RoPE -> Hadamard rotation -> quantize and store
 */
#ifndef MLA_PREPARE_H
#define MLA_PREPARE_H

#include <mla/mla.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Compresses each group of `ratio` tokens into one row. Each column c has its own softmax over the
 * group's tokens t:
 *
 *   row[c] = sum over t of softmax(gates[t, c] + bias[position of t % ratio, c]) * values[t, c]
 *
 * With `overlap`, the rows of values, gates and bias are twice the transform's width. The softmax
 * then takes the first halves of the group before, if there is one, and the second halves of this
 * group. So it spans `ratio` tokens, or twice as many with `overlap`.
 *
 * A request's positions must be consecutive and not negative. The tokens before its first one come
 * from its state, so any chunks give the same bits as one call. */
typedef struct mla_pool {
  uint32_t struct_size;
  int32_t overlap; /* 0 or 1 */

  const void* gates;    /* device: [tokens, row], in the format of the values */
  int64_t gates_stride; /* from one token to the next; default: packed */
  const float* bias;    /* optional, device: [ratio, row] */

  /* Device: [states, ring, 2, row]. The call saves the values and then the gates of position p at
   * p % ring. It may hold anything before a request's position 0. A request can go back by up to
   * ring - span + 1 tokens from the furthest that it has reached, to drop rejected drafts. */
  float* state;
  int64_t state_stride; /* from one state to the next; default: packed */
  int32_t states;
  int32_t ring; /* at least the span, unless there is a page table */

  int32_t batch;            /* requests. Without q_offsets, each has tokens / batch tokens */
  int32_t reserved;         /* must be 0 */
  const int32_t* q_offsets; /* optional, as in mla_attention_args */
  /* Device: [batch], each request's state, and no two alike. A negative one is padding: that
   * request is left out. */
  const int32_t* state_indices;

  /* Optional: makes the states pages of `ring` tokens, which may be fewer than the span, so that
   * requests can share a prefix. state_indices is then a page table, [batch, table_len], and
   * position p is at p % ring of the page that entry p / ring names. A token with a negative page
   * is not saved. One that has no page otherwise, or that must be read from none, raises
   * MLA_FAULT_STATE and is skipped. */
  int64_t table_len;
  int64_t table_stride; /* entries between rows; default table_len */
} mla_pool;
#define MLA_POOL_INIT MLA_STRUCT_INIT(mla_pool)

typedef int32_t mla_norm;
enum {
  MLA_NORM_NONE = 0,
  MLA_NORM_RMS = 1,  /* x / sqrt(mean(x^2) + epsilon) */
  MLA_NORM_LAYER = 2 /* the same, of x less its mean */
};

/* Which d_rope values of a row RoPE turns. */
typedef int32_t mla_turn;
enum { MLA_TURN_NONE = 0, MLA_TURN_LAST = 1, MLA_TURN_FIRST = 2 };

/* Counted in 32-bit words, with the defaults of mla_strides. It never grows. */
typedef struct mla_scale_strides {
  int64_t token;
  int64_t head;
  int64_t word; /* within a row; default 1 */
} mla_scale_strides;

/* What happens to one array of rows. A token that is left out is not appended to a cache, and has
 * zeros in `out`. */
typedef struct mla_transform {
  uint32_t struct_size;
  int32_t heads;       /* rows for each token; default 1, which a pool needs */
  int32_t width;       /* a multiple of 8, up to 65,536; with a pool, up to 1,024 */
  mla_format format;   /* of values: BF16, the default, FP16 or FP32 */
  const void* values;  /* device: [tokens, heads, width] */
  mla_strides strides; /* `request` must be 0 here and in out_strides, which count bytes in E2M1 */

  /* Default 1, and at most 1,024. Tokens form groups of this many positions, from position 0. All
   * but the last token of a group are left out, and RoPE takes the position of the group's first.
   */
  int64_t ratio;
  const mla_pool* pool; /* optional, host */

  mla_norm norm;
  int32_t norm_width; /* the first values, which the norm covers: a multiple of 8; default all */
  float epsilon;      /* positive; default 1e-6 */
  mla_format weight_format; /* of the next two: BF16, FP16 or FP32; default: that of values */
  const void* norm_weight;  /* optional, device: [norm_width], multiplies the normalized values */
  const void* norm_bias;    /* optional, device: [norm_width], is then added */

  mla_turn turn;
  /* MLA_ROPE_HALVES needs a d_rope of 16, 32, 64 or 128 that divides the width. */
  mla_rope_pairing pairing;
  int32_t inverse; /* if 1, turns by the negated angles */

  /* Optional: n, a power of two from 8 to 128 that divides the width. Each n values are multiplied
   * by the matrix whose entry (i, j) is (-1)^popcount(i & j) / sqrt(n). */
  int32_t hadamard;

  /* The result goes to a cache, as in mla_cache_append. Its kv_heads and d_qk are `heads` and
   * `width`. */
  const mla_cache* cache; /* host */
  const int32_t* slots;
  const int64_t* slots_64;

  /* Or it goes to `out`, which may be `values` with the same format and strides, without a pool. */
  void* out; /* device: [tokens, heads, width] */
  mla_strides out_strides;
  mla_format out_format; /* BF16, FP16, FP32, E4M3 or E2M1; default: that of values */
  mla_encoding out_encoding;

  /* In E4M3 and E2M1, each group of values has a scale, which is a power of two:
   *
   *   2^ceil(log2(max(largest magnitude, amax_floor) / largest code))
   *
   * amax_floor also applies to a cache with such scales. docs/formats.md has its defaults. */
  float amax_floor;
  int32_t group_size;      /* a power of two from 8 to 128 that divides the width; default 128 */
  mla_format scale_format; /* FP32, the default, or E8M0, of which a word holds four */
  int32_t reserved;        /* must be 0 */
  void* scales;            /* device: [tokens, heads, words] */
  mla_scale_strides scale_strides;

  /* Optional: folded = head_weights * head_factor, which are the weights that mla_select takes. If
   * a quantized row is one group, `scales` may be NULL, and its scale is multiplied in too. */
  const void* head_weights;      /* device: [tokens, heads] */
  int64_t head_weights_stride;   /* from one token to the next; default heads */
  float* folded;                 /* device: [tokens, heads] */
  float head_factor;             /* default 1 */
  mla_format head_weight_format; /* BF16, FP16 or FP32; default: that of values */
} mla_transform;
#define MLA_TRANSFORM_INIT MLA_STRUCT_INIT(mla_transform)

typedef struct mla_prepare_args {
  uint32_t struct_size;
  int32_t count; /* 1 to 6 */
  /* Host: [count]. They run at the same time, so none may read or write what another writes. */
  const mla_transform* const* transforms;
  int64_t tokens; /* 0 does nothing */

  /* Device: [tokens]. One of them is needed for RoPE, a ratio or a pool. */
  const int32_t* positions;
  const int64_t* positions_64;

  /* Device: [max_positions, d_rope], needed for RoPE. A row is all cosines, then all sines. */
  const void* cos_sin;
  mla_format cos_sin_format; /* FP32, the default, BF16 or FP16 */
  int32_t max_positions;
  int32_t d_rope;   /* a multiple of 8 */
  int32_t reserved; /* must be 0 */
} mla_prepare_args;
#define MLA_PREPARE_ARGS_INIT MLA_STRUCT_INIT(mla_prepare_args)

MLA_API mla_status mla_prepare(mla_context* context, const mla_prepare_args* args, void* stream);

/* mla_prefill, and then mla_prepare of its output. `epilogue` has one transform, whose `values` are
 * attention->out. That array is scratch: unless the transform writes it, it holds nothing useful
 * afterwards. Nor do the results of a token that belongs to no request.
 *
 * The attention kernel applies the transform itself where that is faster. docs/sparse-layer.md says
 * which calls those are. Size the workspace with mla_prefill_query. */
MLA_API mla_status mla_prefill_and_prepare(mla_context* context,
                                           const mla_attention_args* attention,
                                           const mla_prepare_args* epilogue, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* MLA_PREPARE_H */
