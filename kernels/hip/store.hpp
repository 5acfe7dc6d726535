// Rounding results to 16 bits and writing them.
#pragma once

#include "kernels/common/coded_row.hpp"
#include "kernels/common/problem.hpp"
#include "kernels/hip/wave.hpp"

namespace mla::hip {

template <class T, int kCount>
MLA_DEVICE Vector<uint32_t, kCount / 2> rounded(const Vector<float, kCount>& values) {
  Vector<uint32_t, kCount / 2> pairs;
  MLA_UNROLL
  for (int i = 0; i < kCount; i += 2)
    pairs.at[i / 2] = T::encode_pair(values.at[i], values.at[i + 1]);
  return pairs;
}

// As the call asks.
template <class T, int kCount>
MLA_DEVICE Vector<uint32_t, kCount / 2> rounded_output(const Problem& p,
                                                       Vector<float, kCount> values) {
  if (p.rounding != Rounding::kNearestEven) {
    MLA_UNROLL
    for (float& value : values.at) value = cut_to_bf16(value, p.rounding);
  }
  return rounded<T>(values);
}

// Writes values from column `col` of an output row, short of d_v.
template <class T, int kCount>
MLA_DEVICE void store_output(const Problem& p, char* row, int col,
                             const Vector<float, kCount>& values) {
  uint16_t* first = reinterpret_cast<uint16_t*>(row) + col;
  const auto pairs = rounded_output<T>(p, values);
  if (p.aligned) {
    *reinterpret_cast<Vector<uint32_t, kCount / 2>*>(first) = pairs;
    return;
  }
  MLA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (col + i < p.d_v) first[i] = static_cast<uint16_t>(pairs.at[i / 2] >> (i % 2 * 16));
  }
}

}  // namespace mla::hip
