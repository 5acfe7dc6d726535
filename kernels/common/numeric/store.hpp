// Rounding results to 16 bits and writing them.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"

namespace mla {

struct RowForm {
  Rounding rounding;
  bool aligned;
  int d_v;
};

// Writes values from column `col` of an output row, short of the call's d_v.
template <class T, class Call, int kCount>
MLA_INLINE void store_output(const Call& p, char* row, int col, Vector<float, kCount> values) {
  if (p.rounding != Rounding::kNearestEven) {
    MLA_UNROLL
    for (float& value : values.at) value = before_rounding(value, p.rounding);
  }
  uint16_t* first = reinterpret_cast<uint16_t*>(row) + col;
  const auto pairs = rounded<T>(values);
  if (p.aligned) {
    *reinterpret_cast<Vector<uint32_t, kCount / 2>*>(first) = pairs;
    return;
  }
  MLA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (col + i < p.d_v) first[i] = static_cast<uint16_t>(pairs.at[i / 2] >> (i % 2 * 16));
  }
}

}  // namespace mla
