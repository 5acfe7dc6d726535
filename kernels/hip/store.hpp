// Rounding results into the caller's output.
#pragma once

#include "kernels/common/problem.hpp"
#include "kernels/hip/wave.hpp"

namespace mla::hip {

inline constexpr int kQuadValues = 4;

MLA_DEVICE Quad scaled(Quad quad, float factor) {
  MLA_UNROLL
  for (float& value : quad.at) value *= factor;
  return quad;
}

// Writes four values from column `col` of an output row, short of d_v.
template <class T>
MLA_DEVICE void store_quad(const Problem& p, char* row, int col, const Quad& quad) {
  uint16_t* first = reinterpret_cast<uint16_t*>(row) + col;
  const Vector<uint32_t, 2> pairs{
      {T::encode_pair(quad.at[0], quad.at[1]), T::encode_pair(quad.at[2], quad.at[3])}};
  if (p.aligned) {
    *reinterpret_cast<Vector<uint32_t, 2>*>(first) = pairs;
    return;
  }
  MLA_UNROLL
  for (int i = 0; i < kQuadValues; ++i) {
    if (col + i < p.d_v) first[i] = static_cast<uint16_t>(pairs.at[i / 2] >> (i % 2 * 16));
  }
}

}  // namespace mla::hip
