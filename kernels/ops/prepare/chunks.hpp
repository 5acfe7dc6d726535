// Reading and writing eight values of a row that is float, bf16 or fp16.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/gpu/dependent_launch.hpp"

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

// Prefetches an array to a GPU's L2. `lanes` threads share out its cache lines.
MLA_DEVICE void prefetch_values(const char* first, int count, Code code, int lane, int lanes) {
  const int bytes = first != nullptr ? count * bits_of(code) / 8 : 0;
  MLA_NO_UNROLL
  for (int byte = lane * gpu::kCacheLineBytes; byte < bytes; byte += lanes * gpu::kCacheLineBytes)
    gpu::prefetch_to_l2(first + byte);
}

MLA_INLINE void write_floats(float* row, int col, const Values& values, bool aligned) {
  if (aligned) *reinterpret_cast<Values*>(row + col) = values;
  MLA_UNROLL
  for (int i = 0; i < kChunkValues; ++i) {
    if (!aligned) row[col + i] = values.at[i];
  }
}

}  // namespace mla
