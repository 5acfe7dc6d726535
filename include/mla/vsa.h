/* libmla: Video Sparse Attention. The rules of mla.h hold here too.
 * SPDX-License-Identifier: MIT
 *
 * In a build with -DMLA_VSA=OFF, these functions give MLA_ERROR_UNSUPPORTED.
 */
#ifndef MLA_VSA_H
#define MLA_VSA_H

#include <mla/mla.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Tokens come in blocks, of which the first `size` are valid. For each request and head:
 *
 * 1. Q, K and V are averaged over each block's valid tokens.
 * 2. `coarse` is attention over those averages.
 * 3. Each block of queries chooses its `topk` blocks of keys by the logits of that attention, with
 *    ties to the lower block.
 * 4. `sparse` is attention over the valid keys of those blocks.
 * 5. out = coarse * gate + sparse.
 *
 * A block of size 0 takes no part. Whatever lies in tokens that are not valid, NaN included,
 * reaches no result, and their output is 0. */
typedef struct mla_vsa_args {
  uint32_t struct_size;
  int32_t batch; /* 0 does nothing */
  int32_t heads;
  int32_t d;           /* the width of a head, 1 to 128; tuned for 64 and 128 */
  int32_t q_len;       /* tokens, valid or not. The last block may be short */
  int32_t kv_len;      /* default q_len */
  int32_t topk;        /* in blocks: any number from 1 */
  mla_format format;   /* of q, k, v, gate and out: BF16, the default, or FP16 */
  float softmax_scale; /* positive; default 1 / sqrt(d) */
  int32_t reserved;    /* must be 0 */

  const void* q; /* device: [batch, q_len, heads, d]; strides give any other order */
  mla_strides q_strides;
  const void* k; /* device: [batch, kv_len, heads, d] */
  mla_strides k_strides;
  const void* v; /* device: as k */
  mla_strides v_strides;
  const void* gate; /* optional, device: as q; default 1 */
  mla_strides gate_strides;
  void* out; /* device: as q */
  mla_strides out_strides;

  /* Optional, device: the size of each block, for one request; default block_tokens. One that is
   * not 0 to that is cut to it, and raises MLA_FAULT_KV_LENGTH. */
  const int32_t* q_sizes;
  int64_t q_sizes_stride; /* entries from one request's sizes to the next; 0 if all share them */
  const int32_t* kv_sizes;
  int64_t kv_sizes_stride;

  /* Optional, device: [batch, heads, blocks of queries, topk]. Takes the chosen blocks, in order
   * and then padded with -1. */
  int32_t* blocks;

  void* workspace; /* device, 16-byte aligned; may hold anything on entry */
  uint64_t workspace_bytes;

  const char* kernel; /* optional, host: the name of an attention kernel to force on step 4 */

  int64_t block_tokens; /* 64, the default, 128 or 256 */
} mla_vsa_args;
#define MLA_VSA_ARGS_INIT MLA_STRUCT_INIT(mla_vsa_args)

/* As mla_prefill_query. The kernels that it names are those of step 4. */
MLA_API mla_status mla_vsa_query(mla_context* context, const mla_vsa_args* args,
                                 mla_call_info* info);

MLA_API mla_status mla_vsa(mla_context* context, const mla_vsa_args* args, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* MLA_VSA_H */
