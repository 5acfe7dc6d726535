// ggml's q8_0 format, in which a row is a sequence of blocks that each hold their own scale.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/numeric/quantized_row.hpp"

namespace mla {

struct Q8Block {
  static constexpr int kValues = 32;

  uint16_t scale;  // in fp16
  int8_t codes[kValues];
};

// As packing_of(), for code that also supports q8_0.
MLA_INLINE constexpr Packing packing_or_q8(Format format) {
  return format == Format::kQ8 ? Packing{.scheme = {}, .is_q8 = true} : packing_of(format);
}

// Dequantizes the eight values from column `col`, which is a multiple of 8.
MLA_INLINE Values read_q8(const char* row, int col) {
  const Q8Block& block = reinterpret_cast<const Q8Block*>(row)[col / Q8Block::kValues];
  Values values;
  MLA_UNROLL
  for (int i = 0; i < kChunkValues; ++i) values.at[i] = block.codes[col % Q8Block::kValues + i];
  return scaled(values, Fp16::decode(block.scale));
}

// Quantizes eight values as ggml's reference quantizer does, but saturates where that overflows.
// `largest` is the largest magnitude in their block, or NaN if the block has one.
MLA_INLINE void write_q8(char* row, int col, const Values& values, float largest) {
  constexpr float kTopCode = 127;
  constexpr float kTopScale = 65504;
  Q8Block& block = reinterpret_cast<Q8Block*>(row)[col / Q8Block::kValues];
  const float scale = min(largest / kTopCode, kTopScale);
  if (col % Q8Block::kValues == 0) block.scale = Fp16::encode(scale);
  MLA_UNROLL
  for (int i = 0; i < kChunkValues; ++i) {
    const float code = scale >= FLT_MIN ? roundf(values.at[i] * (1 / scale)) : 0;
    block.codes[col % Q8Block::kValues + i] = static_cast<int8_t>(clamp(code, -kTopCode, kTopCode));
  }
}

}  // namespace mla
