// An epilogue that an attention kernel applies in place of writing its 16-bit output: interleaved
// RoPE of the last kCastRopeCols columns, and then a cast to e4m3 with a power of two for each
// group of columns. It gives the bits that mla_prepare would make of a bf16 output.
#pragma once

#include "kernels/common/numeric/tensors.hpp"

namespace mla {

inline constexpr int kCastRopeCols = 64;
inline constexpr int kMinCastGroupLog2 = 5;

struct OutputCast {
  // These two have a row for each token of the batch and each head. Their outer strides are unused.
  Tensor codes;
  Tensor scales;
  Integers positions;
  const float* cos_sin = nullptr;  // null if the call has no cast
  int64_t scale_word_stride = 0;
  int max_positions = 0;
  float sine_sign = 1;
  int16_t group_log2 = 0;
  int16_t min_scale_log2 = 0;
  bool has_byte_scales = false;  // they are e8m0, four to a word, and not floats

  MLA_INLINE bool exists() const { return cos_sin != nullptr; }
};

}  // namespace mla
