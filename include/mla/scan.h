/* libmla: the selective scan of Mamba layers. The rules of mla.h hold here too.
 * SPDX-License-Identifier: MIT
 *
 * In a build with -DMLA_SCAN=OFF, these functions give MLA_ERROR_UNSUPPORTED.
 */
#ifndef MLA_SCAN_H
#define MLA_SCAN_H

#include <mla/mla.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As mla_strides: in elements, and 0 for packed. The steps of a row are contiguous, unless
 * step_strides says otherwise. It never grows. */
typedef struct mla_scan_strides {
  int64_t request; /* must be 0 with offsets */
  int64_t group;   /* of b and c; else 0 */
  int64_t row;     /* from one channel, or one state, to the next */
} mla_scan_strides;

/* For an array that is channels-last, such as [batch, steps, channels], the elements from one step
 * to the next; else 0. Such an array's `row` stride must be 0 or 1. It never grows. */
typedef struct mla_step_strides {
  int64_t u;
  int64_t delta;
  int64_t b;
  int64_t c;
  int64_t z;
  int64_t out;
} mla_step_strides;

/* Each channel has a state h of `states` values. At every step, in float32:
 *
 *   dt  = delta + delta_bias, through softplus if asked
 *   h   = exp(dt * a) * h + dt * b * u
 *   out = c . h + d * u, times z * sigmoid(z) if there is a z
 *
 * Consecutive channels share a group's b and c, and a row of delta and its bias. */
typedef struct mla_scan_args {
  uint32_t struct_size;
  int32_t batch; /* 0 does nothing */
  int32_t channels;
  int32_t steps;          /* any number from 1; with offsets, those of all requests */
  int32_t states;         /* 1 to 256 */
  int32_t groups;         /* default 1; must divide the channels */
  int32_t delta_channels; /* default: the channels, which it must divide */
  int32_t softplus;       /* 0 or 1 */
  mla_format format;      /* of u, delta, b, c and z: FP32, the default, BF16 or FP16 */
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
   * taken in chunks, down to one step a call, gives the same bits as one call, unless it has
   * segments or 16-bit states. */
  const float* initial_state; /* default 0 */
  float* final_state;

  const void* z; /* optional, device: as u */
  mla_scan_strides z_strides;
  mla_step_strides step_strides;

  /* Optional, device: [batch + 1]. The arrays then have no axis of requests, and request r has the
   * steps [r] to [r + 1]. If those are decreasing or out of range, the request is left out, and
   * MLA_FAULT_Q_OFFSETS is raised. A request that is left out touches neither `out` nor a state. */
  const int32_t* offsets;

  /* Optional, device: [batch], and no two alike. The states are then a pool of state_slots, of
   * which request r has slot [r]. A negative one is padding: that request is left out. */
  const int32_t* state_indices;
  const uint8_t* has_initial_state; /* optional, device: [batch]; with 0, a request starts from 0 */
  int64_t state_stride; /* from one request's or slot's states to the next; default: packed */
  int32_t state_slots;  /* with state_indices; else 0 */

  /* Each of these two may stand in for the float32 field above, which must then be NULL. */
  mla_format state_format; /* of those two: BF16 or FP16; else 0 */
  const void* initial_state_16;
  void* final_state_16;

  /* Optional: cuts each request's steps into up to this many segments, which run in parallel. It
   * suits a few channels of many steps. It does the work twice, rounds differently, and needs a
   * workspace. */
  int32_t segments;
  int32_t reserved; /* must be 0 */
  void* workspace;  /* device, 16-byte aligned; may hold anything on entry */
  uint64_t workspace_bytes;
} mla_scan_args;
#define MLA_SCAN_ARGS_INIT MLA_STRUCT_INIT(mla_scan_args)

/* As mla_decode_query. Without segments, a scan needs no workspace. */
MLA_API mla_status mla_scan_query(mla_context* context, const mla_scan_args* args,
                                  mla_call_info* info);

MLA_API mla_status mla_scan(mla_context* context, const mla_scan_args* args, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* MLA_SCAN_H */
