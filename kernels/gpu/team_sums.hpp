// Reducing the values of a row whose columns are divided among adjacent lanes.
#pragma once

#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

// Reduces a value over each kLanes adjacent lanes, all of which get the result.
template <int kLanes, class Value, class Operation>
MLA_DEVICE Value over_lanes(Value value, Operation operation) {
  MLA_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    auto words = bit_cast<Vector<uint32_t, sizeof(Value) / 4>>(value);
    MLA_UNROLL
    for (uint32_t& word : words.at) word = shuffle_xor(word, mask);
    value = operation(value, bit_cast<Value>(words));
  }
  return value;
}

template <int kLanes>
MLA_DEVICE float sum_over_lanes(float value) {
  return over_lanes<kLanes>(value, [](float a, float b) { return a + b; });
}

// Each of kLanes adjacent lanes has a part of kLanes sums. Lane i of those returns the whole of sum
// i. In each round a lane keeps half of its sums, and gives the other half to its partner.
template <int kLanes>
MLA_DEVICE float sum_transposed(float (&sums)[kLanes]) {
  MLA_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool keeps_upper = (thread_index() % kLanes & half) != 0;
    MLA_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      if (i >= half) continue;
      const float lower = sums[i];
      const float upper = sums[i + half];
      sums[i] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, half);
    }
  }
  return sums[0];
}

}  // namespace mla::gpu
