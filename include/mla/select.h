/* libmla: token selection for DeepSeek Sparse Attention. The rules of mla.h hold here too.
 * SPDX-License-Identifier: MIT
 *
 * In a build with -DMLA_SELECT=OFF, these functions give MLA_ERROR_UNSUPPORTED.
 */
#ifndef MLA_SELECT_H
#define MLA_SELECT_H

#include <mla/mla.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The positions of the `topk` largest scores of each row, exactly. Of equal scores the lower
 * position wins, and -0 equals +0. NaN and -infinity are never chosen. A list is in order of
 * position, and is then padded with -1. */
typedef struct mla_topk_args {
  uint32_t struct_size;
  int32_t rows; /* 0 does nothing */
  int32_t len;  /* scores in a row */
  int32_t topk; /* entries in a list: any number from 1 */

  const float* scores;   /* device: [rows, len] */
  int64_t scores_stride; /* from one row to the next; default len */
  /* Optional, device: [rows], how many scores count, from the first. One that is not 0 to len is
   * cut to that, and raises MLA_FAULT_KV_LENGTH. */
  const int32_t* lengths;

  int32_t* indices;       /* device: [rows, topk] */
  int64_t indices_stride; /* default topk */
  int32_t* counts;        /* optional, device: [rows], the entries before the padding */
} mla_topk_args;
#define MLA_TOPK_ARGS_INIT MLA_STRUCT_INIT(mla_topk_args)

MLA_API mla_status mla_topk(mla_context* context, const mla_topk_args* args, void* stream);

/* Whether a list names keys, or the tokens that they stand for: see `ratio`. */
typedef int32_t mla_expansion;
enum {
  MLA_EXPAND_NONE = 0,
  MLA_EXPAND_TOKENS =
      1, /* key j becomes j * ratio to j * ratio + ratio - 1: topk * ratio entries */
  /* Those, and then the tokens that the query sees after its last whole key: ratio - 1 more. */
  MLA_EXPAND_WITH_TAIL = 2
};

/* Scores each query token t against the keys s that it sees,
 *
 *   score(t, s) = sum over heads h of weights[t, h] * max(q[t, h] . key[s], 0)
 *
 * and lists the best as mla_topk does. A key that a fault makes absent scores -infinity. */
typedef struct mla_select_args {
  uint32_t struct_size;
  int32_t batch; /* requests; 0 does nothing */
  int32_t heads; /* 1 to 128 */

  int32_t q_len; /* these three as in mla_attention_args. A token of no request gets only -1 */
  const int32_t* q_offsets;
  int64_t q_tokens;

  mla_format q_format; /* BF16, the default, E4M3, or E2M1, whose strides count bytes */
  mla_encoding q_encoding;
  const void* q; /* device: [tokens, heads, 128] */
  mla_strides q_strides;
  const float* weights; /* device: [tokens, heads]. Fold any scale of q's into them */
  mla_strides weights_strides;

  /* Host: any FP8_132 format, FP4_68, or BF16 with d_qk 128; one KV head and no `rope`. */
  const mla_cache* cache;
  const int32_t* kv_lens; /* these five as in mla_attention_args */
  const int32_t* page_table;
  int64_t page_table_len;
  int64_t page_table_stride;
  const int32_t* page_offsets;

  mla_mask mask; /* MLA_MASK_NONE or MLA_MASK_CAUSAL */
  /* The keys that a row of scores has room for; default page_table_len * page_size, or with
   * candidates blocks * block_size. Later keys are skipped, and raise MLA_FAULT_KV_LENGTH. */
  int32_t max_kv_len;

  int32_t topk; /* entries in a list: any number from 1 */
  /* What the lists hold, as in mla_selection. Slots are those of this cache, so they suit an
   * attention cache with the same page size and page table. */
  mla_index_kind kind;
  int32_t* indices;       /* device: [tokens, topk], or wider with `expand` */
  int64_t indices_stride; /* from one token to the next; default: packed */
  int32_t* counts;        /* optional, device: [tokens], the entries before the padding */

  /* Optional, device: [tokens, max_kv_len]. A row starts with the token's first key, or has its
   * candidates block after block. The rest of it stays as it is. */
  float* scores;
  int64_t scores_stride; /* default max_kv_len */

  /* Device, 16-byte aligned; may hold anything on entry. Tokens are taken in chunks of as many as
   * it has room for, which does not change the results. Each takes 4 * max_kv_len + 32 bytes; 4 *
   * topk + 4 more with starts, ends, candidates or `expand`; and 4 more for each block with
   * best_blocks. */
  void* workspace;
  uint64_t workspace_bytes;

  const char* kernel; /* optional, host: the name of a kernel to force */

  mla_products products;
  int32_t reserved; /* must be 0 */

  /* With E2M1 queries, device: [tokens, heads, 4], an E8M0 scale for each 32 values. */
  const void* q_scales;
  mla_strides q_scales_strides;

  /* Default 1: each key stands for this many tokens. kv_lens still counts tokens, so a request has
   * kv_lens / ratio keys, and a causal query at position p sees (p + 1) / ratio of them. */
  int32_t ratio;
  mla_expansion expand; /* needs MLA_INDEX_POSITION */

  /* Optional, device: [tokens]. A token sees no key before its start, nor from its end on. If one
   * is negative it sees none, and MLA_FAULT_KV_START is raised. */
  const int32_t* starts;
  const int32_t* ends;

  /* So many of a token's first and last keys score +infinity: together at most topk. They must be 0
   * with candidates. */
  int32_t keep_first;
  int32_t keep_last;

  /* Selection in two levels. Block b is the keys from b * block_size on, and scores as its best key
   * does. The block of a token's last key scores +infinity. */
  int32_t block_size; /* 1 to 1,024, with either of the next two */
  int32_t blocks;     /* entries in a list of blocks */
  /* Optional, device: [tokens, blocks]. Takes the best blocks, as mla_topk lists them. It goes with
   * neither starts nor candidates. */
  int32_t* best_blocks;
  /* Optional, device: lists as best_blocks takes them. A token sees only the keys of its blocks. */
  const int32_t* candidates;
} mla_select_args;
#define MLA_SELECT_ARGS_INIT MLA_STRUCT_INIT(mla_select_args)

/* As mla_decode_query. The workspace that it asks for is at most 256 MiB, or one token's. */
MLA_API mla_status mla_select_query(mla_context* context, const mla_select_args* args,
                                    mla_call_info* info);

MLA_API mla_status mla_select(mla_context* context, const mla_select_args* args, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* MLA_SELECT_H */
