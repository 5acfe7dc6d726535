// Reading and writing eight values of a row that is float, bf16 or fp16.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"

namespace mla {

// `col` is a multiple of 8. An `aligned` row starts on a multiple of 16 bytes. Unless the chunk
// `exists`, it is zeros. That leaves a kernel one predicated load, which others can overlap.
MLA_INLINE Values read_chunk(const char* row, int col, Code code, bool aligned,
                             bool exists = true) {
  Values values;
  if (code == Code::kFloat) {
    if (!exists) return {};
    const float* first = reinterpret_cast<const float*>(row) + col;
    if (aligned) values = *reinterpret_cast<const Values*>(first);
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      if (!aligned) values.at[i] = first[i];
    }
    return values;
  }
  const Chunk codes =
      exists
          ? QuantizedRow(const_cast<char*>(row) + col * kValueBytes).load(0, kChunkValues, aligned)
          : Chunk{};
  return code == Code::kBf16 ? decode(codes, Code::kBf16, {}) : decode(codes, Code::kFp16, {});
}

MLA_INLINE void write_floats(float* row, int col, const Values& values, bool aligned) {
  if (aligned) *reinterpret_cast<Values*>(row + col) = values;
  MLA_UNROLL
  for (int i = 0; i < kChunkValues; ++i) {
    if (!aligned) row[col + i] = values.at[i];
  }
}

}  // namespace mla
