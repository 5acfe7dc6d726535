// One validated mla_scan, and its arithmetic. Every back end takes a channel's steps one after
// another, each in the same way, which is why chunks chain exactly.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/common/numeric/fast_math.hpp"

namespace mla {

inline constexpr int kMaxScanStates = 256;

// ln(1 + e^x), to a few units in the last place even where it is tiny. It takes the logarithm as
// 2 atanh(z), whose z is at most 1/3.
MLA_INLINE float softplus(float x) {
  const float small = fast_exp2(-fabsf(x) * kLog2e);
  const float z = small * fast_reciprocal(2.0F + small);
  float series = 2.0F / 13;
  MLA_UNROLL
  for (int power = 11; power > 0; power -= 2) series = fmaf(series, z * z, 2.0F / power);
  return fmaf(series, z, fmaxf(x, 0.0F));
}

struct Scan {
  int batch = 0;
  int channels = 0;
  int steps = 0;
  int states = 0;
  Divisor group_channels;  // the channels that share b and c
  Divisor delta_channels;  // the channels that share a row of delta
  bool has_softplus = false;
  bool aligned = false;  // every row starts on a multiple of four of its values
  Code code = Code::kFloat;
  Code out_code = Code::kFloat;

  // These tensors are indexed by request, group and row.
  Tensor u;
  Tensor delta;
  Tensor b;
  Tensor c;
  Tensor out;

  const float* a = nullptr;
  const float* d = nullptr;  // these four may be null
  const float* delta_bias = nullptr;
  const float* initial_state = nullptr;
  float* final_state = nullptr;

  MLA_INLINE float rate_log2(int channel, int state) const {
    return a[int64_t{channel} * states + state] * kLog2e;
  }

  MLA_INLINE int64_t state_index(int request, int channel, int state) const {
    return (int64_t{request} * channels + channel) * states + state;
  }

  MLA_INLINE float first_state(int request, int channel, int state) const {
    return initial_state != nullptr ? initial_state[state_index(request, channel, state)] : 0.0F;
  }

  MLA_INLINE float bias(int channel) const {
    return delta_bias != nullptr ? delta_bias[delta_channels.quotient(channel)] : 0.0F;
  }

  MLA_INLINE float skip(int channel) const { return d != nullptr ? d[channel] : 0.0F; }

  // Turns values of delta into time steps dt.
  template <int kCount>
  MLA_INLINE Vector<float, kCount> time_steps(Vector<float, kCount> deltas, float own_bias) const {
    MLA_UNROLL
    for (float& value : deltas.at) value += own_bias;
    if (!has_softplus) return deltas;
    MLA_UNROLL
    for (float& value : deltas.at) value = softplus(value);
    return deltas;
  }
};

inline constexpr Features kPortableScan{Feature::kUnalignedRows, Feature::kSoftplus,
                                        Feature::kSkipConnection, Feature::kDeltaBias,
                                        Feature::kCarriedState};

namespace cpu {
Kernel scan_kernel();
}

namespace gpu {
Kernel scan_kernel();
}

}  // namespace mla
