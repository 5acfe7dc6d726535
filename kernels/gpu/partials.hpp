// How GPU kernels store a row of a partial result for the split-KV combine.
//
// Writing and reading these rows is most of the cost of a split, so they are fp16. Each group of
// columns has a float scale, which gives them the range of bf16 with eight times its precision.
#pragma once

#include "kernels/common/numeric/tensors.hpp"

namespace mla::gpu {

struct PartialRow {
  static constexpr int kGroupCols = 64;

  // Each group repeats the row's LSE, so that one load gives the combine all that it needs.
  struct alignas(8) Weight {
    float scale;  // normalized result = value * scale
    float lse2;
  };

  uint16_t values[kMaxDv];
  Weight weights[kMaxDv / kGroupCols];
};

// Powers of two that bring magnitudes up to `largest` just inside fp16's range, and back.
struct PartialScale {
  MLA_INLINE explicit PartialScale(float largest) {
    constexpr uint32_t kTopPower = 14;
    constexpr uint32_t kBias = 127;
    const uint32_t exponent = max(bit_cast<uint32_t>(largest) >> 23, kTopPower + 1) - kTopPower;
    decode = bit_cast<float>(exponent << 23);
    encode = bit_cast<float>((2 * kBias - exponent) << 23);
  }

  float encode;
  float decode;
};

}  // namespace mla::gpu
