/* libmla: the gradients of prefill attention, Video Sparse Attention and the scan. The rules of
 * mla.h hold here too.
 * SPDX-License-Identifier: MIT
 *
 * A backward call takes the arguments of its forward call, whose inputs and results must be as that
 * left them. Their workspace and `kernel` are ignored. d_x is the gradient of the loss with respect
 * to x. A call overwrites its gradients, none of which may overlap another buffer. The same call
 * gives the same bits, unless the forward call has MLA_PRODUCTS_FAST_BACKWARD.
 *
 * In a build with -DMLA_BACKWARD=OFF, or without the operator, these functions give
 * MLA_ERROR_UNSUPPORTED.
 */
#ifndef MLA_BACKWARD_H
#define MLA_BACKWARD_H

#include <mla/scan.h>
#include <mla/vsa.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The forward call must have an `lse`. Its queries, keys and output must be 16-bit, which is also
 * the format of their gradients, and it must have no second cache. A bias gets no gradient. */
typedef struct mla_prefill_backward_args {
  uint32_t struct_size;
  int32_t reserved;                  /* must be 0 */
  const mla_attention_args* forward; /* host */

  const void* d_out; /* device: [tokens, heads, d_v] */
  mla_strides d_out_strides;
  const float* d_lse; /* optional, device: [tokens, heads] */
  mla_strides d_lse_strides;

  /* Rows are whole, also where the forward call has their RoPE values apart. A row that sees no
   * key, or that no query sees, gets zeros. The d_q of a token of no request stays as it is. */
  void* d_q; /* device: [tokens, heads, d_qk] */
  mla_strides d_q_strides;
  /* Device: [rows, kv_heads, d_qk]. If the heads share their RoPE values, add up those columns over
   * the heads. With a cache it is [num_pages, page_size, kv_heads, d_qk], `request` is the stride
   * of a page, and it includes the gradient of the values. */
  void* d_k;
  mla_strides d_k_strides;
  void* d_v; /* device: [rows, kv_heads, d_v]; NULL with a cache */
  mla_strides d_v_strides;
  float* d_sinks; /* optional with sinks, device: [heads] */

  /* Device, 16-byte aligned; may hold anything on entry. It has 8 bytes for each value of d_k and
   * d_v, for as many KV heads at a time as fit 256 MiB, or one. With lists of keys on Hopper, each
   * SM adds 512 bytes for each key of a list. With no cache, MLA_PRODUCTS_FAST_BACKWARD adds 768
   * bytes there for each token and head. */
  void* workspace;
  uint64_t workspace_bytes;

  const char* kernel; /* optional, host: as in mla_attention_args, for the backward pass */
} mla_prefill_backward_args;
#define MLA_PREFILL_BACKWARD_ARGS_INIT MLA_STRUCT_INIT(mla_prefill_backward_args)

/* As mla_decode_query. */
MLA_API mla_status mla_prefill_backward_query(mla_context* context,
                                              const mla_prefill_backward_args* args,
                                              mla_call_info* info);

MLA_API mla_status mla_prefill_backward(mla_context* context, const mla_prefill_backward_args* args,
                                        void* stream);

/* Every array is on the device, and has the shape and format of the one that it is the gradient of.
 * The choice of blocks has no gradient, and tokens that are not valid get zeros. */
typedef struct mla_vsa_backward_args {
  uint32_t struct_size;
  int32_t reserved;            /* must be 0 */
  const mla_vsa_args* forward; /* host */

  const void* d_out;
  mla_strides d_out_strides;

  void* d_q;
  mla_strides d_q_strides;
  void* d_k;
  mla_strides d_k_strides;
  void* d_v;
  mla_strides d_v_strides;
  void* d_gate; /* optional with a gate */
  mla_strides d_gate_strides;

  void* workspace; /* 16-byte aligned; may hold anything on entry */
  uint64_t workspace_bytes;
} mla_vsa_backward_args;
#define MLA_VSA_BACKWARD_ARGS_INIT MLA_STRUCT_INIT(mla_vsa_backward_args)

MLA_API mla_status mla_vsa_backward_query(mla_context* context, const mla_vsa_backward_args* args,
                                          mla_call_info* info);

MLA_API mla_status mla_vsa_backward(mla_context* context, const mla_vsa_backward_args* args,
                                    void* stream);

/* The forward call must not have overwritten its initial state. Every array is on the device, and
 * has the shape and format of the one that it is the gradient of. All but d_out are packed, with
 * the steps last. The gradients of steps of no request, or of one that is left out, stay as they
 * are. */
typedef struct mla_scan_backward_args {
  uint32_t struct_size;
  int32_t reserved;             /* must be 0 */
  const mla_scan_args* forward; /* host */

  const void* d_out;
  mla_scan_strides d_out_strides;
  int64_t d_out_step_stride; /* as in mla_step_strides */

  void* d_u;
  void* d_delta;
  void* d_b;
  void* d_c;
  float* d_a;
  void* d_z; /* each of these three is optional if the forward call has that input */
  float* d_d;
  float* d_delta_bias;

  /* Optional: [batch, channels, states] of float32, also if the states are 16-bit or in a pool. A
   * request that starts from 0 gets zeros. */
  const float* d_final_state;
  float* d_initial_state;

  /* 16-byte aligned; may hold anything on entry. It has about 8 + states / 2 bytes for each value
   * of u. */
  void* workspace;
  uint64_t workspace_bytes;
} mla_scan_backward_args;
#define MLA_SCAN_BACKWARD_ARGS_INIT MLA_STRUCT_INIT(mla_scan_backward_args)

MLA_API mla_status mla_scan_backward_query(mla_context* context, const mla_scan_backward_args* args,
                                           mla_call_info* info);

MLA_API mla_status mla_scan_backward(mla_context* context, const mla_scan_backward_args* args,
                                     void* stream);

#ifdef __cplusplus
}
#endif

#endif /* MLA_BACKWARD_H */
