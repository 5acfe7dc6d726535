// The epilogue and the split-KV combine of the kernels that keep their results in float32.
#pragma once

#include "kernels/common/scheduler/combine.hpp"

namespace mla {

struct alignas(64) FloatPartialRow {
  float values[kMaxDv];
  float lse2;
};

// Writes `count` values to a row of the output from column `col`, in the output's format.
MLA_INLINE void store_floats(const Problem& p, RowIndex at, int col, const float* values,
                             int count) {
  auto* const wide = reinterpret_cast<float*>(p.out.row(at));
  auto* const narrow = reinterpret_cast<uint16_t*>(p.out.row(at));
  const Rounding rounding = p.rounding;
  if (p.has_float_output) {
    for (int i = 0; i < count; ++i) wide[col + i] = values[i];
  } else if (p.format == Format::kFp16) {
    for (int i = 0; i < count; ++i) narrow[col + i] = Fp16::encode(values[i]);
  } else if (rounding == Rounding::kNearestEven) {
    for (int i = 0; i < count; ++i) narrow[col + i] = Bf16::encode(values[i]);
  } else {
    for (int i = 0; i < count; ++i)
      narrow[col + i] = Bf16::encode(before_rounding(values[i], rounding));
  }
}

// Combines the partial results of a row in `count` columns from `col`, at most kMaxCols and all
// in one panel. `source` is a SplitWorkItem or a SplitRequest. Whoever has column 0 also writes the
// row's statistics.
template <int kMaxCols, class Source>
MLA_INLINE void combine_floats(const Problem& p, const Schedule& s, const Source& source, int row,
                               int col, int count) {
  const auto stored = [&](int part) MLA_INLINE_LAMBDA {
    return s.partial<FloatPartialRow>(source.partial_row(s, part, row), col / kMaxDv,
                                      value_panels(p.d_v));
  };
  Softmax softmax;
  for (int part = 0; part < source.parts(); ++part) softmax.raise_max(stored(part)->lse2);
  float out[kMaxCols] = {};
  for (int part = 0; part < source.parts(); ++part) {
    const FloatPartialRow& partial = *stored(part);
    const float weight = softmax.add(partial.lse2);
    for (int i = 0; i < count; ++i) out[i] += weight * partial.values[col % kMaxDv + i];
  }
  const RowIndex at = source.locate(p, row);
  const RowEnd end = softmax.finish(sink_logit(p.sinks, at.head));
  for (int i = 0; i < count; ++i) out[i] *= end.normalizer;
  store_floats(p, at, col, out, count);
  if (col == 0) store_combined_statistics(p, s, source, row, end.lse2);
}

}  // namespace mla
