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

MLA_INLINE float sigmoid(float x) { return fast_reciprocal(1.0F + fast_exp2(-x * kLog2e)); }

// A tensor that is indexed by request, group and row, and whose rows are steps.
struct ScanArray : Tensor {
  int64_t step_stride = 1;  // in values
};

// The states of one sequence: [channels, states].
struct StateRows {
  char* data = nullptr;
  Code code = Code::kFloat;

  // States that the call lacks read as 0.
  MLA_INLINE float read(int64_t index) const {
    return data != nullptr ? read_plain(data + index * (bits_of(code) / 8), 0, code) : 0.0F;
  }
  MLA_INLINE void write(int64_t index, float value) const {
    if (data != nullptr) write_plain(data + index * (bits_of(code) / 8), 0, code, value);
  }
};

// The steps that are scanned one after another: a request's, or those of one of its segments.
struct ScanSequence {
  bool exists = false;  // false if the request is left out
  int outer = 0;        // its index on the arrays' axis of requests
  int first = 0;        // its first step in the arrays
  int steps = 0;
  StateRows initial;
  StateRows final;

  // Returns the address of a row's value at one of the sequence's steps.
  MLA_INLINE char* at(const ScanArray& array, Code code, int group, int row, int step = 0) const {
    return array.row({outer, group, row}) +
           (first + step) * array.step_stride * (bits_of(code) / 8);
  }

  MLA_INLINE float read(const ScanArray& array, Code code, int group, int row, int step) const {
    return read_plain(at(array, code, group, row, step), 0, code);
  }
};

// A call with segments is scanned twice: see segments.hpp.
enum class ScanPass : int32_t { kWhole, kSegmentEnds, kSegments };

// Segments start on a multiple of this many steps, which keeps their rows aligned.
inline constexpr int kSegmentSteps = 32;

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

  ScanArray u;
  ScanArray delta;
  ScanArray b;
  ScanArray c;
  ScanArray out;

  const float* a = nullptr;
  const float* d = nullptr;  // every pointer from here on may be null
  const float* delta_bias = nullptr;
  StateRows initial_states;
  StateRows final_states;
  int64_t state_stride = 0;  // in values

  ScanArray z;
  const int32_t* offsets = nullptr;
  const int32_t* state_indices = nullptr;
  const uint8_t* has_initial_state = nullptr;
  int state_slots = 0;
  ScanPass pass = ScanPass::kWhole;
  Divisor segments;
  float* carries = nullptr;        // [sequences, channels, states]
  float* segment_times = nullptr;  // [sequences, channels]
  FaultFlags faults;

  bool has_step_strides() const {
    return (u.step_stride | delta.step_stride | b.step_stride | c.step_stride | z.step_stride |
            out.step_stride) != 1;
  }

  bool has_16_bit_states() const {
    return initial_states.code != Code::kFloat || final_states.code != Code::kFloat;
  }

  // Returns a copy in which the rarer features are constants, so that the compiler drops their
  // code.
  MLA_INLINE Scan as_plain() const {
    Scan plain = *this;
    plain.u.step_stride = plain.delta.step_stride = plain.out.step_stride = 1;
    plain.b.step_stride = plain.c.step_stride = 1;
    plain.initial_states.code = plain.final_states.code = Code::kFloat;
    plain.z = {};
    plain.offsets = plain.state_indices = nullptr;
    plain.has_initial_state = nullptr;
    plain.pass = ScanPass::kWhole;
    return plain;
  }

  // Whether as_plain() describes this call completely.
  bool needs_only_plain() const {
    return !has_step_strides() && !has_16_bit_states() && z.data == nullptr && offsets == nullptr &&
           state_indices == nullptr && has_initial_state == nullptr && pass == ScanPass::kWhole;
  }

  MLA_INLINE int groups() const { return group_channels.quotient(channels); }
  MLA_INLINE int sequences() const {
    return pass == ScanPass::kWhole ? batch : batch * segments.value();
  }

  MLA_INLINE ScanSequence request(int index) const {
    const int slot = state_indices != nullptr ? state_indices[index] : index;
    if (state_indices != nullptr && (slot < 0 || slot >= state_slots)) {
      if (slot >= 0) faults.raise(Fault::kState);
      return {};
    }
    const bool starts_from_zero = has_initial_state != nullptr && has_initial_state[index] == 0;
    ScanSequence own{true,
                     index,
                     0,
                     steps,
                     starts_from_zero ? StateRows{} : slot_of(initial_states, slot),
                     slot_of(final_states, slot)};
    if (offsets == nullptr) return own;
    const int begin = offsets[index];
    const int end = offsets[index + 1];
    if (begin < 0 || end < begin || end > steps) {
      faults.raise(Fault::kQOffsets);
      return {};
    }
    own.outer = 0;
    own.first = begin;
    own.steps = end - begin;
    return own;
  }

  MLA_INLINE ScanSequence sequence(int index) const {
    if (pass == ScanPass::kWhole) return request(index);
    ScanSequence own = request(segments.quotient(index));
    const int segment = segments.remainder(index);
    const int size = round_up(ceil_div(own.steps, segments.value()), int{kSegmentSteps});
    const auto skipped = static_cast<int>(min<int64_t>(int64_t{segment} * size, own.steps));
    own.first += skipped;
    own.steps = min(size, own.steps - skipped);
    const StateRows carry{reinterpret_cast<char*>(carries + int64_t{index} * channels * states)};
    if (pass == ScanPass::kSegmentEnds) {
      own.initial = {};
      own.final = carry;
    } else {
      own.initial = carry;
      if (segment + 1 < segments.value()) own.final = {};
    }
    return own;
  }

  MLA_INLINE bool writes_out() const { return pass != ScanPass::kSegmentEnds; }

  MLA_INLINE int64_t state_index(int channel, int state) const {
    return int64_t{channel} * states + state;
  }

  MLA_INLINE float rate_log2(int channel, int state) const {
    return a[state_index(channel, state)] * kLog2e;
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

  // Returns a channel's dt at one step.
  MLA_INLINE float time_step(const ScanSequence& own, int channel, int step) const {
    const float given = own.read(delta, code, 0, delta_channels.quotient(channel), step);
    return time_steps<1>({given}, bias(channel)).at[0];
  }

  // Returns the factor by which z gates a channel's output at one step.
  MLA_INLINE float gate(const ScanSequence& own, int channel, int step) const {
    if (z.data == nullptr) return 1.0F;
    const float value = own.read(z, code, 0, channel, step);
    return value * sigmoid(value);
  }

 private:
  MLA_INLINE StateRows slot_of(StateRows all, int slot) const {
    if (all.data != nullptr) all.data += slot * state_stride * (bits_of(all.code) / 8);
    return all;
  }
};

inline constexpr Features kPortableScan{
    Feature::kUnalignedRows, Feature::kSoftplus,    Feature::kSkipConnection, Feature::kDeltaBias,
    Feature::kCarriedState,  Feature::kGate,        Feature::kRaggedSteps,    Feature::kStatePool,
    Feature::kStateFlags,    Feature::k16BitStates, Feature::kChannelsLast,   Feature::kSegments};

namespace cpu {
Kernel scan_kernel();
}

namespace gpu {
Kernel scan_kernel();
}

}  // namespace mla
