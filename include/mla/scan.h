/* libmla: the selective scan of Mamba layers, forward. The rules of mla.h hold here too.
 * SPDX-License-Identifier: MIT
 *
 * In a build with -DMLA_SCAN=OFF, the function gives MLA_ERROR_UNSUPPORTED.
 */
#ifndef MLA_SCAN_H
#define MLA_SCAN_H

#include <mla/mla.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As mla_strides: in elements, 0 for packed, and the steps of a row are contiguous. It never
 * grows. */
typedef struct mla_scan_strides {
  int64_t request;
  int64_t group; /* of b and c; else 0 */
  int64_t row;   /* from one channel, or one state, to the next */
} mla_scan_strides;

/* Each channel has a state h of `states` values. At every step, in float32:
 *
 *   dt  = delta + delta_bias, through softplus if asked
 *   h   = exp(dt * a) * h + dt * b * u
 *   out = c . h + d * u
 *
 * Consecutive channels share a group's b and c, and a row of delta and its bias. */
typedef struct mla_scan_args {
  uint32_t struct_size;
  int32_t batch; /* 0 does nothing */
  int32_t channels;
  int32_t steps;          /* any number from 1 */
  int32_t states;         /* 1 to 256 */
  int32_t groups;         /* default 1; must divide the channels */
  int32_t delta_channels; /* default: the channels, which it must divide */
  int32_t softplus;       /* 0 or 1 */
  mla_format format;      /* of u, delta, b and c: FP32, the default, BF16 or FP16 */
  mla_format out_format;  /* FP32 or `format`, which is the default */

  const void* u; /* device: [batch, channels, steps] */
  mla_scan_strides u_strides;
  const void* delta; /* device: [batch, delta_channels, steps] */
  mla_scan_strides delta_strides;
  const void* b; /* device: [batch, groups, states, steps] */
  mla_scan_strides b_strides;
  const void* c; /* device: as b */
  mla_scan_strides c_strides;
  void* out; /* device: as u */
  mla_scan_strides out_strides;

  const float* a;          /* device: [channels, states] */
  const float* d;          /* optional, device: [channels] */
  const float* delta_bias; /* optional, device: [delta_channels] */

  /* Optional, device: [batch, channels, states]. They may be the same array. A sequence that is
   * taken in chunks, down to one step a call, gives the same bits as one call. */
  const float* initial_state; /* default 0 */
  float* final_state;
} mla_scan_args;
#define MLA_SCAN_ARGS_INIT MLA_STRUCT_INIT(mla_scan_args)

MLA_API mla_status mla_scan(mla_context* context, const mla_scan_args* args, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* MLA_SCAN_H */
